"""The package as users install it."""

import shutil
import site
import subprocess
import sys
import zipfile

import pytest

import swarmpulse
from support import ROOT


def run(*command, **options):
    subprocess.run(list(map(str, command)), check=True, **options)


def source_files():
    files = {path.relative_to(ROOT) for folder in ("peers", "schemas", "swarm") for path in (ROOT / folder).rglob("*")}
    files |= {
        path.relative_to(ROOT / "src/swarmpulse") for path in (ROOT / "src/swarmpulse").iterdir() if path.is_file()
    }
    return {
        f"swarmpulse/{path}"
        for path in files
        if "__pycache__" not in path.parts and (path.suffix or path.name == "LICENSE")
    }


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as one commit, so that what is not committed yet is tested too."""
    folder = tmp_path_factory.mktemp("repository")
    for name in "peers", "schemas", "swarm", "src":
        shutil.copytree(
            ROOT / name, folder / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__", "*-info")
        )
    for name in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, folder)
    for command in "init -q", "add .", "-c user.name=test -c user.email=test@example.invalid commit -q -m tree":
        run("git", *command.split(), cwd=folder)
    return folder


def install(source, folder):
    """A new environment with swarmpulse from `source`. It borrows our libraries, but not our editable swarmpulse."""
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    run(sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "--quiet", "--no-deps", source)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "libraries.pth").write_text(site.getsitepackages()[0])
    return packages


def test_a_git_install_holds_the_whole_tree(repository, tmp_path):
    packages = install(f"git+file://{repository}", tmp_path / "venv")
    installed = {path for path in (packages / "swarmpulse").rglob("*") if path.is_file() and path.suffix != ".pyc"}
    assert {str(path.relative_to(packages)) for path in installed} == source_files()


@pytest.mark.slow
def test_a_wheel_holds_the_whole_tree_and_runs_the_demo_beside_a_users_own_modules(repository, machine):
    run(sys.executable, "-m", "build", "--outdir", machine.folder, repository)  # by way of the sdist
    (wheel,) = machine.folder.glob("*.whl")
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == source_files()
    install(wheel, machine.folder / "venv")
    for name in "schemas", "peers", "swarm":
        (machine.folder / f"{name}.py").write_text("raise SystemExit('the wrong module')")
    demo = machine.start(machine.folder / "venv/bin/python", "-m", "swarmpulse", "demo")
    assert demo.wait(380) == 0
    assert "The weights of all 3 peers are equal." in demo.out
    assert demo.out.count("saved step 24,") == 3
    losses = [
        float(line.split("loss ")[1].split()[0])
        for line in demo.out.splitlines()
        if "| loss " in line and "loss -" not in line
    ]
    assert losses[0] > 5 > 3.6 > losses[-1]
    assert (machine.survivors(), machine.litter()) == ([], [])


def test_every_public_name_exists_and_importing_is_light(machine):
    assert all(getattr(swarmpulse, name).__name__ == name for name in swarmpulse.__all__)
    process = machine.start(
        sys.executable, "-c", "import sys, swarmpulse; print(sorted({'torch', 'loguru'} & set(sys.modules)))"
    )
    assert (process.wait(), process.out) == (0, "[]\n")
