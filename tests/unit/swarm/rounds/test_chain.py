"""A coordinator's steps, without a network."""

import errno
import shutil

import pytest
import torch

from support import INSTANCE, flip_a_bit
from support.sparse import Net
from support.vectors import as_step, as_update, decoded, one_matrix
from swarmpulse import ConfigError
from swarmpulse.schemas.chain import Snapshot
from swarmpulse.schemas.task import Task
from swarmpulse.swarm.protocol.blobs import BlobStore
from swarmpulse.swarm.protocol.identity import Identity
from swarmpulse.swarm.protocol.records import Rejected
from swarmpulse.swarm.rounds.chain.chain import SNAPSHOT_EVERY, Chain, begin_chain, describe_model
from swarmpulse.swarm.rounds.chain.files import StepsDamaged, blobs_in
from swarmpulse.swarm.rounds.chain.tensors import from_bytes, split_model
from swarmpulse.swarm.rounds.checks.trust import Trust
from swarmpulse.swarm.rounds.codecs.top_k import Entries
from swarmpulse.swarm.rounds.coordinator.open_step import Arrival, OpenStep, Verdict
from swarmpulse.swarm.rounds.optimizers.rule_state import load_rule_state, save_rule_state
from swarmpulse.swarm.rounds.optimizers.step_rule import StepRule
from swarmpulse.swarm.rounds.staleness import MAX_AGE
from swarmpulse.swarm.rounds.updates import Update, pack_update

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
    gradients = as_update(scale * torch.randn(chain.info.size))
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
    with pytest.raises(StepsDamaged, match="missing or damaged"):
        Chain.load(tmp_path)


def test_a_step_that_could_not_be_written_was_never_taken(chain, tmp_path):
    take_steps(chain, 2)
    before = chain.head
    (tmp_path / "blobs").rename(tmp_path / "away")
    (tmp_path / "blobs").touch()
    with pytest.raises(OSError):
        chain.close_step(OWNER, as_step(torch.ones(chain.info.size)), torch.zeros(0), {}, 1.0)
    (tmp_path / "blobs").unlink()
    (tmp_path / "away").rename(tmp_path / "blobs")
    assert Chain.load(tmp_path).head == before


def test_late_work_counts_while_it_is_a_small_part_of_a_step(chain):
    start = chain.link.digest
    step = take_steps(chain, 2)
    assert step.add(update(chain, 15, start)).counted == 15 and not step.is_full
    take_steps(chain, 1, step)
    assert step.add(update(chain, 4, start)).counted == 4
    with pytest.raises(Rejected, match="stale"):
        step.add(update(chain, 4, start))
    take_steps(chain, MAX_AGE, step)
    with pytest.raises(Rejected, match="other_weights"):
        step.add(update(chain, 1, start))


def test_a_banned_signer_is_refused_and_a_wild_count_is_capped(chain):
    step = OpenStep(chain, TASK, SESSION, Trust())
    with pytest.raises(Rejected, match="banned"):
        step.add(update(chain)._replace(banned=[PEER.id]))
    assert step.add(update(chain, 10**18)) == Verdict(2 * TASK.target_batch_size, "too_many")


def test_a_tiny_peer_that_holds_the_model_back_is_told_of_and_a_ban_ends_it(chain):
    def move(**circumstances):
        before = chain.vector.clone()
        step.add(update(chain)._replace(**circumstances))
        step.close(OWNER, 1.0)
        return (chain.vector - before).norm()

    step, tiny = OpenStep(chain, TASK, SESSION, Trust(recomputes=True)), Identity()
    step.add(update(chain, signer=tiny, scale=1e-14))
    held_back = max(move(), move())
    assert f"{PEER.id} are over 100 times as large as those of {tiny.id}" in step.norm_warning
    assert held_back * 100 < move(banned=[tiny.id]) and step.norm_warning is None


def test_a_banned_peer_is_no_yardstick_for_the_screens(chain):
    step, tiny = OpenStep(chain, TASK, SESSION, Trust()), Identity()
    step.add(update(chain, signer=tiny, scale=1e-14))
    with pytest.raises(Rejected, match="outsized"):
        step.add(update(chain))
    assert step.add(update(chain)._replace(banned=[tiny.id])).counted == 16


def test_buffers_follow_the_majority_of_samples(chain):
    step = OpenStep(chain, TASK, SESSION, Trust())
    for samples, value in (3, -1e30), (10, 0.1), (3, 5.0):
        step.add(update(chain, samples, buffers=value, signer=Identity()))
    step.close(OWNER, 1.0)
    assert (from_bytes(chain.store.get_payload(chain.link.step.buffers)) == 0.1).all()


def test_a_huge_update_is_clipped_and_even_alone_moves_no_weight_far():
    def step_after(*gradients):
        rule = StepRule(one_matrix(100), TASK.optimizer)
        for peer, gradient in enumerate(gradients):
            rule.add(str(peer), rule.decode(as_update(torch.full([100], gradient))), 4, 4)
        return decoded(rule.step_codec, rule.close_step(torch.zeros(100), 0), 100)

    assert (step_after(1.0, 1.0, -1e12) < 0).all()
    assert step_after(-1e30).abs().max() < 1.01 * TASK.optimizer.learning_rate


@pytest.mark.parametrize("mishap", ["restart", *range(7)])
def test_a_restart_or_a_full_disk_at_any_write_changes_no_bit_of_the_steps(chain, tmp_path, monkeypatch, mishap):
    def open_step(chain, rule):
        return OpenStep(chain, TASK, SESSION, Trust(), rule=rule)

    def train(folder, mishap):
        chain = Chain.load(folder)
        rule = StepRule(chain.info.parameters, TASK.optimizer)
        step, writes, failures = open_step(chain, rule), iter(range(10**6)), 0
        torch.manual_seed(0)
        for number in range(8):
            arrival = update(chain, 8)
            with monkeypatch.context() as patch:
                if number in (4, 5):
                    patch.setattr(BlobStore, "put", lambda *given: fail() if next(writes) == mishap else put(*given))
                for _ in range(2):  # as the coordinator's turn is repeated
                    try:
                        if arrival is not None:
                            assert step.add(arrival).counted == 8
                        arrival = None
                        if step.is_full:
                            step.close(OWNER, 1.0)
                    except OSError:
                        failures += 1
                        step = open_step(chain := Chain.load(folder), rule)
            if mishap == "restart" and number == 4:
                save_rule_state(rule, chain.link.step.model, tmp_path / "state")
                rule = StepRule(chain.info.parameters, TASK.optimizer)
                assert load_rule_state(rule, chain.link.step.model, tmp_path / "state")
                step = open_step(chain := Chain.load(folder), rule)
        assert failures == (mishap in range(6))
        return Chain.load(folder)

    def fail():
        raise OSError(errno.ENOSPC, "No space left on device")

    put = BlobStore.put
    for name in "calm", "troubled":
        shutil.copytree(tmp_path / "blobs", tmp_path / name / "blobs")
        shutil.copy(tmp_path / "head.json", tmp_path / name)
    calm, troubled = train(tmp_path / "calm", None), train(tmp_path / "troubled", mishap)
    assert calm.head.step == 4 and torch.equal(calm.vector, troubled.vector) and calm.credit == troubled.credit


def test_an_update_that_is_sent_again_after_a_restart_counts_once(chain):
    gradients = as_update(torch.randn(chain.info.size))
    sent = Update(chain.link.digest, 8, gradients, chain.buffers)
    OpenStep(chain, TASK, SESSION, Trust()).add(Arrival(pack_update(sent, PEER, SESSION, "a" * 16), 0.0))
    again = OpenStep(chain, TASK, "2" * 16, Trust())
    with pytest.raises(Rejected, match="replayed"):
        again.add(Arrival(pack_update(sent, PEER, "2" * 16, "a" * 16), 0.0))
    assert again.credit == {PEER.id: 8}


def test_a_damaged_optimizer_state_is_not_loaded(chain, tmp_path):
    rule = StepRule(chain.info.parameters, TASK.optimizer)
    take_steps(chain, 1, OpenStep(chain, TASK, SESSION, Trust(), rule=rule))
    save_rule_state(rule, "model", path := tmp_path / "state")
    fresh = StepRule(chain.info.parameters, TASK.optimizer)
    assert not load_rule_state(fresh, "another", path)
    flip_a_bit(path, -5)
    with pytest.raises(ConfigError, match="damaged"):
        load_rule_state(fresh, "model", path)
    assert fresh.steps_taken == 0 and not any(each.any() for each in fresh.state.values())


def test_a_short_step_weighs_as_its_samples_do():
    def second_step(fullness):
        rule = StepRule(one_matrix(8), TASK.optimizer.model_copy(update={"weight_decay": 0.0}))
        for share in 1, fullness:
            rule.add_scaled([Entries(torch.arange(8), torch.full([8], 0.01))], 1, 1)
            change = decoded(rule.step_codec, rule.close_step(torch.zeros(8), 0, share), 8)
        return change.abs().mean()

    assert second_step(0.01) < 0.03 * second_step(1)
