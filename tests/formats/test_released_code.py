"""The released code, from this repository's history, in one run with today's."""

import io
import json
import subprocess
import tarfile

import pytest

from support import LOOPBACK, ROOT, need, wait_until

RELEASE = "1d735a3"
CONFIG = (
    "checkpoint_every = 2\n[task]\ntarget_batch_size = 64\ntiming = { matchmaking_time = 1, averaging_timeout = 5 }"
)


@pytest.fixture
def released(tmp_path, machine):
    """Its folder, and the environment in which a process imports it."""
    archive = subprocess.run(["git", "-C", ROOT, "archive", RELEASE], capture_output=True, check=False)
    need(archive.returncode == 0, "this repository's history")
    folder = tmp_path / "released"
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(folder, filter="data")
    environment = {"PYTHONPATH": f"{folder / 'src'}:{ROOT / 'tests/support/site'}"}
    probe = machine.python("-c", "import swarmpulse.swarm.version as old; print(old.__file__)", **environment)
    assert probe.wait() == 0 and probe.out.startswith(str(folder))
    return folder, environment


@pytest.mark.slow
@pytest.mark.parametrize("coordinator_is_released", [True, False])
def test_a_released_peer_and_a_new_one_average_in_eithers_run(machine, released, coordinator_is_released):
    folder, old = released
    (machine.folder / "run.toml").write_text(CONFIG)
    coordinator = machine.coordinator(
        "--config",
        "run.toml",
        *["--public"] * (not coordinator_is_released),
        **(old if coordinator_is_released else {}),
    )
    options = json.dumps({"initial_peers": coordinator.address})
    starts = [(folder / "tests", old), (ROOT / "tests/support", {})][:: 1 if coordinator_is_released else -1]
    peers = []
    for root, environment in starts:  # so that the second downloads from the other version
        peers.append(machine.python(root / "averaging_loop.py", options, **environment))
        peers[-1].wait_for("group of")
    wait_until(lambda: all(peer.out.count("group of 2") >= 2 for peer in peers))
    assert "2 of 2 peers acknowledged" in machine.run("stop", "--state_dir", "run")
    assert [each.wait() for each in (*peers, coordinator)] == [0, 0, 0]
    assert peers[0].result == peers[1].result
    final = json.loads((machine.folder / "run/checkpoints/final/swarmpulse.json").read_text())
    assert (final["step"], final["fingerprint"]) == (peers[0].result["step"], peers[0].result["weights"])


@pytest.mark.parametrize("names_the_run", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_released_peer_cannot_join_a_sparse_run(machine, released, sparse_run, names_the_run):
    coordinator = sparse_run(public=True)
    flags = ["--initial_peers", *coordinator.addresses, "--host_maddrs", LOOPBACK, "--join_timeout", 5]
    flags += ["--run_id", "run", "--coordinator", coordinator.id] * names_the_run
    peer = machine.swarmpulse("peer", *flags, **released[1])
    assert peer.wait() in (2, 3)
    assert "upgrade" in peer.err.lower()
    assert coordinator.status().peers == []


@pytest.mark.slow
def test_a_released_coordinator_counts_a_peer_with_32_metrics_and_reads_its_first_eight(
    machine, released, join, tmp_path
):
    coordinator = machine.coordinator(**released[1])
    peer = join([coordinator.address], volunteer_key=tmp_path / "key")
    peer.report_metrics({f"{number:02}".ljust(32, "x"): 1 / 3 for number in range(32)})
    peer.report(step=1, loss=2.0, samples=7)
    status = wait_until(lambda: (found := machine.store()).samples_total == 7 and found)
    assert len(status.user_metrics) == 8 and status.rejected == {}
