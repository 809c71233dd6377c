import tempfile
from pathlib import Path

import pytest

from swarmpulse.peers.local_folders import remove_folder


def leave_folder(parent, prefix):
    parent.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
    (folder / "model.safetensors").touch()
    return folder


@pytest.fixture
def killed(tmp_path):
    """A state folder with each temporary file and folder that a killed process can leave."""
    state = tmp_path / "state"
    checkpoints = state / "checkpoints"
    for prefix in ".hand-over-", ".publish-":
        leave_folder(state, prefix)
    for prefix in ".draft-", ".evaluated-":
        leave_folder(checkpoints, prefix)
    for name in "identity.key", "node.json", "join_line", "invitation":
        (state / name).touch()
        (state / f".{name}.k3_x9q0a").touch()
    (checkpoints / ".best").symlink_to("best-1-2")  # broken
    (checkpoints / ".latest-copied").mkdir()
    first_save = leave_folder(checkpoints / "club-0123abcd", "step-7-")
    first_save.with_name(".latest").symlink_to(first_save.name)
    return state


@pytest.mark.parametrize("has_database", [True, False])
def test_removal_takes_what_a_killed_process_left(killed, has_database):
    if has_database:
        (killed / "run.db").touch()
    remove_folder(killed)
    assert not killed.exists()


def test_removal_leaves_the_users_own_files_with_similar_names(killed):
    own = {
        killed / name
        for name in (
            ".identity.key.bak",
            ".publish",
            "checkpoints/.gitignore",
            "checkpoints/mine/step-7-abcdefgh",
            "checkpoints/club-0123abcd/notes.txt",
        )
    }
    for file in own:
        file.parent.mkdir(exist_ok=True)
        file.touch()
    remove_folder(killed)
    assert {each for each in killed.rglob("*") if not each.is_dir()} == own
