"""A coordinator's steps, without a network."""

import pytest
import torch

from support import INSTANCE, lines_with
from support.sparse import Net
from swarmpulse import ConfigError
from swarmpulse.schemas.chain import Snapshot
from swarmpulse.schemas.task import Task
from swarmpulse.swarm.core.staleness import MAX_AGE
from swarmpulse.swarm.core.trust import Trust
from swarmpulse.swarm.protocol.identity import Identity
from swarmpulse.swarm.protocol.records import Rejected
from swarmpulse.swarm.sync.sparse.chain import SNAPSHOT_EVERY, Chain, begin_chain, blobs_in, describe_model
from swarmpulse.swarm.sync.sparse.codec import UPDATE_KEEPS_ONE_IN, decode, take_largest
from swarmpulse.swarm.sync.sparse.open_step import Arrival, OpenStep
from swarmpulse.swarm.sync.sparse.step_rule import StepRule
from swarmpulse.swarm.sync.sparse.tensors import from_bytes, split_model
from swarmpulse.swarm.sync.sparse.updates import Update, pack_update

OWNER, PEER = Identity(), Identity()
TASK = Task(target_batch_size=16)
SESSION = "1" * 16


@pytest.fixture
def chain(tmp_path):
    model = Net(width=16)
    parts = split_model(model, (each for each in model.parameters() if each.requires_grad))
    begin_chain(tmp_path, OWNER, INSTANCE, parts, describe_model(blobs_in(tmp_path), parts, {}, "0" * 64), 0.0)
    return Chain.load(tmp_path)


def update(chain, samples=16, base=None, buffers=1.0, signer=PEER, scale=1.0):
    gradients = take_largest(scale * torch.randn(chain.info.size), UPDATE_KEEPS_ONE_IN)
    values = torch.full([sum(each.size for each in chain.info.buffers)], buffers)
    return Arrival(pack_update(Update(base or chain.link.digest, samples, gradients, values), signer, SESSION), 0.0)


def take_steps(chain, count, step=None):
    step = step or OpenStep(chain, TASK, SESSION, Trust())
    for _ in range(count):
        step.add(update(chain))
        step.close(OWNER, 1.0)
    return step


def test_a_chain_comes_back_from_disk_bit_for_bit_and_stays_small(chain, tmp_path):
    sizes = []
    for _ in range(2):
        take_steps(chain, 3 * SNAPSHOT_EVERY + 1)
        chain.prune()
        sizes.append(len(list(chain.store.folder.iterdir())))
    again = Chain.load(tmp_path)
    assert again.head == chain.head and torch.equal(again.vector, chain.vector)
    assert again.credit == {PEER.id: 16 * chain.head.step}
    assert sizes[1] <= sizes[0] + 3


def test_a_damaged_snapshot_is_rebuilt_and_a_damaged_step_is_named(chain, tmp_path):
    take_steps(chain, SNAPSHOT_EVERY + 2)
    (part,) = chain.store.get_message(chain.head.snapshot, Snapshot).weights.parts
    (chain.store.folder / part).write_bytes(b"damaged")
    again = Chain.load(tmp_path)
    assert torch.equal(again.vector, chain.vector)
    take_steps(again, 1)
    (again.store.folder / again.link.step.change.parts[0]).write_bytes(b"damaged")
    with pytest.raises(ConfigError, match=r"missing or damaged\. Restore"):
        Chain.load(tmp_path)


def test_a_step_that_could_not_be_written_was_never_taken(chain, tmp_path):
    take_steps(chain, 2)
    before = chain.head
    (tmp_path / "blobs").rename(tmp_path / "away")
    (tmp_path / "blobs").touch()
    with pytest.raises(OSError):
        chain.close_step(OWNER, take_largest(torch.ones(chain.info.size), 8), torch.zeros(0), {}, 1.0)
    (tmp_path / "blobs").unlink()
    (tmp_path / "away").rename(tmp_path / "blobs")
    assert Chain.load(tmp_path).head == before


def test_late_work_counts_while_it_is_a_small_part_of_a_step(chain):
    start = chain.link.digest
    step = take_steps(chain, 2)
    assert step.add(update(chain, 15, start)) == 15 and not step.is_full
    take_steps(chain, 1, step)
    assert step.add(update(chain, 4, start)) == 4
    with pytest.raises(Rejected, match="stale"):
        step.add(update(chain, 4, start))
    take_steps(chain, MAX_AGE, step)
    with pytest.raises(Rejected, match="other_weights"):
        step.add(update(chain, 1, start))


def test_a_banned_signer_is_refused_and_a_wild_count_is_capped(chain):
    step = OpenStep(chain, TASK, SESSION, Trust())
    with pytest.raises(Rejected, match="banned"):
        step.add(update(chain)._replace(banned=[PEER.id]))
    assert step.add(update(chain, 10**18)) == 2 * TASK.target_batch_size


def test_a_tiny_peer_that_holds_the_model_back_is_told_of_and_a_ban_ends_it(chain, log):
    def move(**circumstances):
        before = chain.vector.clone()
        step.add(update(chain)._replace(**circumstances))
        step.close(OWNER, 1.0)
        return (chain.vector - before).norm()

    step, tiny = OpenStep(chain, TASK, SESSION, Trust(recomputes=True)), Identity()
    step.add(update(chain, signer=tiny, scale=1e-14))
    assert max(move(), move()) * 100 < move(banned=[tiny.id])
    assert len(lines_with(log, f"{PEER.id} are over 100 times as large as those of {tiny.id}")) == 1


def test_a_banned_peer_is_no_yardstick_for_the_screens(chain):
    step, tiny = OpenStep(chain, TASK, SESSION, Trust()), Identity()
    step.add(update(chain, signer=tiny, scale=1e-14))
    with pytest.raises(Rejected, match="outsized"):
        step.add(update(chain))
    assert step.add(update(chain)._replace(banned=[tiny.id])) == 16


def test_buffers_follow_the_majority_of_samples(chain):
    step = OpenStep(chain, TASK, SESSION, Trust())
    for samples, value in (3, -1e30), (10, 0.1), (3, 5.0):
        step.add(update(chain, samples, buffers=value, signer=Identity()))
    step.close(OWNER, 1.0)
    assert (from_bytes(chain.store.get_payload(chain.link.step.buffers)) == 0.1).all()


def test_a_huge_update_is_clipped_and_even_alone_moves_no_weight_far():
    def step_after(*gradients):
        rule, change = StepRule(torch.zeros(100), TASK.optimizer), torch.zeros(100)
        for peer, gradient in enumerate(gradients):
            rule.add(str(peer), rule.decode(take_largest(torch.full([100], gradient), UPDATE_KEEPS_ONE_IN)), 4, 4)
        for entries in decode(rule.close_step(torch.zeros(100), 0), 100, 8):
            entries.add_to(change)
        return change

    assert (step_after(1.0, 1.0, -1e12) < 0).all()
    assert step_after(-1e30).abs().max() < 1.01 * TASK.optimizer.learning_rate
