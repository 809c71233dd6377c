from contextlib import closing

import pytest

from swarmpulse import ConfigError
from swarmpulse.swarm.protocol.credentials import Credentials
from swarmpulse.swarm.runtime.state_folder import StateFolder


def test_an_identity_lasts_and_only_its_owner_can_read_it(tmp_path):
    assert Credentials(StateFolder(tmp_path)).identity().id == Credentials(StateFolder(tmp_path)).identity().id
    assert (tmp_path / "identity.key").stat().st_mode & 0o777 == 0o600


def test_a_folder_serves_one_process_and_a_second_peer_gets_the_next(stack):
    first, second = (stack.enter_context(closing(StateFolder.claim(None, "peer"))) for _ in range(2))
    assert Credentials(first).identity().id != Credentials(second).identity().id
    with pytest.raises(ConfigError, match="Another swarmpulse is using"):
        StateFolder.claim(first.path, "peer")
    assert StateFolder(first.path).in_use()
    first.close()
    assert not StateFolder(first.path).in_use()


def test_a_successor_knows_what_the_last_holder_wrote_as_it_left(tmp_path, monkeypatch):
    def leave_meanwhile(condition, patience):
        first.remember(standby=True)
        first.close()
        return condition()

    first = StateFolder.claim(tmp_path, "peer")
    monkeypatch.setattr("swarmpulse.swarm.runtime.state_folder.wait_until", leave_meanwhile)
    with closing(StateFolder.claim(tmp_path, "peer")) as second:
        assert second.memory.standby


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("identity.key", b"", "damaged"),
        ("identity.key", b"\x08\x01\x12\x40" + bytes(64), "damaged"),
        ("node.json", b'{"format": 1, "owners": 3}', "damaged"),
        ("node.json", b"[", "damaged"),
        ("node.json", b'{"format": 2}', "Upgrade swarmpulse"),
    ],
)
def test_a_damaged_or_newer_file_is_named_and_kept(tmp_path, name, content, problem):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ConfigError, match=f"{name}.*{problem}"):
        Credentials(StateFolder(tmp_path)).identity()
    assert (tmp_path / name).read_bytes() == content
