"""Released code, from this repository's history, meets today's. Whoever is older is told to upgrade."""

import io
import subprocess
import tarfile

import pytest

from support import LOOPBACK, ROOT, need
from swarmpulse import JoinError

FIRST, LATEST = "1d735a3", "e28af49"
pytestmark = pytest.mark.slow


@pytest.fixture
def released(tmp_path):
    def environment_of(release):
        archive = subprocess.run(["git", "-C", ROOT, "archive", release], capture_output=True, check=False)
        need(archive.returncode == 0, "this repository's history")
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
            tar.extractall(tmp_path / release, filter="data")
        return {"PYTHONPATH": f"{tmp_path / release / 'src'}:{ROOT / 'tests/support/site'}"}

    return environment_of


@pytest.mark.parametrize(("release", "names_the_run"), [(FIRST, False), (LATEST, False), (LATEST, True)])
def test_an_older_peer_is_told_to_upgrade_and_trains_nothing(machine, released, coordinate, release, names_the_run):
    coordinator = coordinate(public=True)
    flags = ["--initial_peers", *coordinator.addresses, "--host_maddrs", LOOPBACK, "--join_timeout", 2]
    flags += ["--run_id", "run", "--coordinator", coordinator.id] * names_the_run
    peer = machine.swarmpulse("peer", *flags, **released(release))
    assert peer.wait() == 3
    assert "upgrade" in peer.err.lower()
    assert coordinator.status().peers == []


def test_a_peer_asks_an_older_organiser_to_upgrade(machine, released, join):
    coordinator = machine.coordinator(**released(LATEST))
    with pytest.raises(JoinError, match=r"older swarmpulse\. Ask the organiser to upgrade"):
        join([coordinator.address])
