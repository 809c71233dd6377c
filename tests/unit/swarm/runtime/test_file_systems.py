import errno
import fcntl
from contextlib import closing
from types import SimpleNamespace

import psutil
import pytest

import swarmpulse
from swarmpulse.peers.coordinator.store.database import Database
from swarmpulse.swarm.runtime.state_folder import StateFolder


@pytest.fixture
def mount(monkeypatch, tmp_path):
    def mount(kind, options="rw"):
        places = [("/", "ext4", "rw"), (str(tmp_path), kind, options), (f"{tmp_path}-beside", "ext4", "rw")]
        table = [SimpleNamespace(mountpoint=place, fstype=kind, opts=opts) for place, kind, opts in places]
        monkeypatch.setattr(psutil, "disk_partitions", lambda all: table)

    return mount


def test_a_database_that_moves_to_a_network_leaves_wal_mode_and_loses_nothing(mount, tmp_path):
    with closing(Database(tmp_path)) as database:
        database.note("kept", 1)
        assert database.query("PRAGMA journal_mode") == [("wal",)]
    mount("nfs4")
    with closing(Database(tmp_path)) as database:
        assert (database.query("PRAGMA journal_mode"), database.noted("kept")) == ([("delete",)], 1)


@pytest.mark.parametrize(("kind", "options"), [("nfs", "rw,nolock"), ("cifs", "nobrl"), ("fuse.sshfs", "rw")])
def test_a_network_folder_without_shared_locks_is_refused(mount, tmp_path, kind, options):
    mount(kind, options)
    with pytest.raises(swarmpulse.ConfigError, match=f"network file system .{kind}.*local disk"):
        swarmpulse.coordinate("run", state_dir=tmp_path / "run", host_maddrs="/ip4/127.0.0.1/tcp/0", dashboard="off")
    assert list(tmp_path.iterdir()) == []


def test_a_file_system_without_locks_is_named(monkeypatch, tmp_path):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    with pytest.raises(swarmpulse.ConfigError, match=r"No locks available.*local disk"):
        StateFolder.claim(tmp_path, "peer")
