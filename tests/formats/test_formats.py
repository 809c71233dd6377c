"""What version 1 of each format wrote must open for ever. Never write the files in v1/ again: add a folder."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from support.formats import unpack
from swarmpulse import ConfigError, TrainState
from swarmpulse.peers.coordinator.store.history_store import HistoryStore
from swarmpulse.peers.coordinator.store.run_store import RunStore
from swarmpulse.peers.training.checkpoint import Checkpoints
from swarmpulse.swarm.protocol.credentials import Credentials
from swarmpulse.swarm.runtime.state_folder import StateFolder

V1 = Path(__file__).parent / "v1"
FACTS = json.loads((V1 / "facts.json").read_text())


@pytest.fixture
def folder(tmp_path):
    return unpack(V1, tmp_path / "run")


def holds(new, old):
    """Later versions may add fields."""
    if isinstance(old, dict):
        return all(holds(new[key], value) for key, value in old.items())
    return len(new) == len(old) and all(map(holds, new, old)) if isinstance(old, list) else new == old


def test_a_state_folder_opens_whole(folder):
    with closing(RunStore(folder, None)) as store:
        assert Credentials(store.folder).identity().id == FACTS["owner"]
        assert holds(store.folder.memory.model_dump(), json.loads((folder / "node.json").read_text()))
        assert holds(store.status().model_dump(mode="json"), FACTS["status"])
        assert [list(each) for each in HistoryStore(store.database).points()] == FACTS["history"]
        assert [each.text for each in HistoryStore(store.database).events()] == FACTS["events"]
        assert [each.name for each in store.database.invitations()] == ["ada"]


def test_an_invitation_still_admits(folder):
    invitation = Credentials(StateFolder(folder)).invitation(None, [])
    assert (invitation.policy.owner, invitation.grant.name) == (FACTS["owner"], "ada")
    assert invitation.policy.refusal(invitation.pass_for("holder"), "holder", FACTS["time"], writing=True) is None


def test_a_checkpoint_and_a_train_state_open(folder):
    with closing(RunStore(folder, None)) as store:
        model, state = Checkpoints(folder, store.database.orders().spec).load()
    assert (model.config.n_embd, state["state"]["local_epoch"]) == (4, 3)
    restored = TrainState()
    restored.load_state_dict(FACTS["train_state"])
    assert holds(restored.state_dict(), FACTS["train_state"])


def cut_short(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def from_the_future(path):
    if path.name == "run.db":
        with closing(sqlite3.connect(path)) as database:
            database.execute("PRAGMA user_version = 99")
    elif path.name == "invitation":
        path.write_text(path.read_text().replace("swpl1", "swpl9"))
    else:
        path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))


@pytest.mark.parametrize(
    ("name", "harm"),
    [
        *((name, cut_short) for name in ["identity.key", "*/*/latest/model.safetensors", "*/*/latest/optimizer.pt"]),
        *(
            (name, harm)
            for name in ["run.db", "node.json", "invitation", "*/*/latest/swarmpulse.json"]
            for harm in (cut_short, from_the_future)
        ),
    ],
)
def test_a_damaged_or_newer_file_is_named_and_never_overwritten(folder, name, harm):
    (path,) = folder.glob(name)
    harm(path)
    before = path.read_bytes()
    advice = "Upgrade swarmpulse" if harm is from_the_future else "damaged"
    with pytest.raises(ConfigError, match=advice) as error, closing(RunStore(folder, None)) as store:
        store.status(), Credentials(store.folder).identity(), Credentials(store.folder).invitation(None, [])
        Checkpoints(folder, store.database.orders().spec).load()
    assert str(path.parent if "*" in name else path) in str(error.value) and path.read_bytes() == before
