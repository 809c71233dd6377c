"""Whichever file of a run's steps is damaged, the run goes on from what is intact."""

import shutil
from contextlib import suppress

import pytest
import torch

from support import INSTANCE, flip_a_bit
from support.sparse import Net
from support.vectors import as_step
from swarmpulse import ConfigError
from swarmpulse.schemas.stored import CheckpointInfo
from swarmpulse.swarm.protocol.identity import Identity
from swarmpulse.swarm.rounds.chain.chain import Chain, begin_chain, describe_model
from swarmpulse.swarm.rounds.chain.files import StepsDamaged, blobs_in
from swarmpulse.swarm.rounds.chain.salvage import last_damage, mend_head, salvage
from swarmpulse.swarm.rounds.chain.tensors import split_model
from swarmpulse.swarm.rounds.coordinator.checkpoints import write_checkpoint
from swarmpulse.swarm.sync.kept_models import KeptModels

OWNER = Identity()
STEPS = 5


def make_run(state_dir, checkpoint_at):
    """Returns each step's weights."""
    model, steps = Net(width=4), state_dir / "steps"
    parts = split_model(model, (each for each in model.parameters() if each.requires_grad))
    begin_chain(steps, OWNER, INSTANCE, parts, describe_model(blobs_in(steps), parts, {}, "0" * 64), 0.0)
    chain, models = Chain.load(steps), KeptModels(state_dir)
    weights = [chain.vector.clone()]
    for step in range(1, STEPS + 1):
        change = as_step(torch.randn(chain.info.size))
        chain.close_step(OWNER, change, chain.buffers + 1, {OWNER.id: step}, step, ((0, step),))
        weights.append(chain.vector.clone())
        if step == checkpoint_at:
            with models.draft() as draft:
                info = CheckpointInfo(run_id="run", step=step, fingerprint=write_checkpoint(chain.weights(), draft))
                models.install(draft, info, final=False)
    return weights


def start(state_dir):
    mend_head(state_dir, OWNER, STEPS, has_standbys=False)
    with suppress(StepsDamaged):
        return Chain.load(state_dir / "steps")
    return salvage(state_dir, OWNER, STEPS, has_standbys=False)


@pytest.mark.parametrize("checkpoint_at", [3, STEPS])
def test_one_flipped_bit_in_any_file_loses_no_more_than_it_must(tmp_path, checkpoint_at):
    weights = make_run(tmp_path / "whole", checkpoint_at)
    reached = set()
    for number, file in enumerate(each for each in (tmp_path / "whole/steps").rglob("*") if each.is_file()):
        copy = shutil.copytree(tmp_path / "whole", tmp_path / str(number), symlinks=True)
        flip_a_bit(damaged := copy / file.relative_to(tmp_path / "whole"))
        content = damaged.read_bytes()
        chain = start(copy)
        step = chain.head.step
        assert torch.equal(chain.vector, weights[step]) and chain.returned == ((0, step),)
        assert chain.credit == {OWNER.id: sum(range(step + 1))} and Chain.load(copy / "steps").head == chain.head
        assert any(each.read_bytes() == content for each in (copy / "steps").rglob("*") if each.is_file())
        if step < STEPS:
            assert f"{STEPS} w" in last_damage(copy)[0] and f"goes on from step {step}" in last_damage(copy)[0]
        reached.add(step)
    assert reached == set(range(checkpoint_at, STEPS + 1))


def test_a_chain_of_one_step_survives_the_loss_of_that_step(tmp_path):
    weights = make_run(tmp_path, STEPS)
    chain = Chain.load(tmp_path / "steps").renewed(OWNER, 9.0)
    chain.store.keep_only({chain.link.digest})
    flip_a_bit(chain.store.folder / chain.link.digest)
    assert torch.equal(start(tmp_path).vector, weights[-1]) and "No step was lost" in last_damage(tmp_path)[0]


@pytest.mark.parametrize("content", [b"", b'{"format": 1, "he', bytes(200), None])
def test_a_head_that_is_cut_short_or_gone_loses_nothing(tmp_path, content):
    weights = make_run(tmp_path, None)
    head = tmp_path / "steps/head.json"
    head.unlink() if content is None else head.write_bytes(content)
    assert torch.equal(start(tmp_path).vector, weights[-1]) and "No step was lost" in last_damage(tmp_path)[0]


def test_a_damaged_checkpoint_is_set_aside_and_with_nothing_intact_the_error_says_what_to_do(tmp_path):
    make_run(tmp_path, STEPS)
    snapshot = Chain.load(tmp_path / "steps").head.snapshot
    (tmp_path / "steps/blobs" / snapshot).write_bytes(b"damaged")
    (tmp_path / "checkpoints/latest/model.safetensors").write_bytes(b"damaged")
    with pytest.raises(ConfigError, match=r"no snapshot or checkpoint is intact\. Restore"):
        start(tmp_path)
    assert list(tmp_path.glob("steps/damaged/step-5-*/model.safetensors"))
    assert salvage(tmp_path, OWNER, STEPS, has_standbys=True) is None
