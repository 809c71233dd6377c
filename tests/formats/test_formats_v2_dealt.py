"""A run on dealt chats must open for ever. It took four steps of eight sequences, and was rolled back to the third."""

import json
from contextlib import closing
from pathlib import Path

import pytest

from support.formats import unpack
from support.tasks import chat_task
from swarmpulse import ConfigError
from swarmpulse.peers.coordinator.startup.initial_model import _task_digest
from swarmpulse.peers.coordinator.store.run_store import RunStore
from swarmpulse.peers.coordinator.store.step_record import StepRecord
from swarmpulse.peers.training.objectives.token_rows import unpack_rows
from swarmpulse.schemas.stored import CHAIN_STATE_FILE, ChainState
from swarmpulse.swarm.rounds.chain.chain import Chain
from swarmpulse.swarm.rounds.chain.files import shards_of
from swarmpulse.swarm.rounds.dealing.dealer import locate
from swarmpulse.swarm.rounds.updates import unpack_update
from swarmpulse.swarm.runtime.files import load_stored

DEALT = Path(__file__).parent / "v2/dealt"
FACTS = json.loads((DEALT.parent / "facts.json").read_text())["dealt"]


@pytest.fixture
def folder(tmp_path):
    return unpack(DEALT, tmp_path / "run")


def test_it_goes_on_without_its_files_and_with_its_record_and_verdicts(folder, coordinate, volunteer):
    coordinator = coordinate()
    database = coordinator._context.database
    steps = [(each.step, each.samples) for each in StepRecord(database).steps() if not each.undone]
    assert steps == [(0, {}), *((step, {FACTS["peer"]: 8}) for step in (1, 2, 3))]
    assert {peer: each.left_out for peer, each in database.check_histories().peers.items()} == FACTS["left_out"]
    coordinator.extend()
    assert volunteer(coordinator).wait() == "reached step 4" and coordinator.wait(120)
    assert coordinator.status().samples_accepted >= 32


def test_it_resumes_with_its_config_which_named_no_text_field(folder, coordinate, tmp_path):
    model = {"config": {"model_type": "gpt2", "n_layer": 1, "n_embd": 4, "n_head": 1, "n_positions": 48}}
    task = chat_task(tmp_path, model=model, target_batch_size=8, evaluation={"every": 2, "samples": 4})
    with pytest.raises(ConfigError, match=r'differs .*: task\.data\.text_field was "text" and is now "prompt"\.'):
        coordinate(task=task | {"data": task["data"] | {"text_field": "prompt"}})
    assert coordinate(task=task).status().model_step == 3


def test_its_task_has_the_digest_that_step_0_keeps(folder):
    """Or a run that has not begun would be made anew, from files that may be gone."""
    with closing(RunStore(folder, None)) as store:
        assert _task_digest(store.database.spec().task) == Chain.load(folder / "steps").info.task


def test_positions_name_the_same_sequences(folder):
    chain = Chain.load(folder / "steps")
    assert (chain.head.step, chain.head.rollback, chain.returned) == (3, 2, ((0, 24),))
    places = [locate(chain.info.start.corpus, 0, position) for position in (0, 1, 2, 40)]
    assert places == [(0, row) for row in FACTS["rows"]]
    (shard,) = shards_of(chain.store, chain.info)
    assert unpack_rows(chain.store.get(shard), 48)[FACTS["rows"][0]].tolist() == FACTS["first_sequence"]


def test_an_update_keeps_its_positions_and_witnesses(folder):
    signer, _, update = unpack_update((DEALT / "update").read_bytes(), Chain.load(folder / "steps").info)
    assert (signer, update.spans, len(update.witnesses)) == (FACTS["peer"], ((0, 4),), 4)
    assert update.witnesses[0] == (0, bytes.fromhex(FACTS["witness"]))


def test_a_checkpoint_keeps_what_a_rollback_needs():
    (path,) = DEALT.glob(f"checkpoints/step-2-*/{CHAIN_STATE_FILE}")
    state = load_stored(path, ChainState)
    assert (state.credit, state.returned) == ({FACTS["peer"]: 16}, ((0, 16),))
