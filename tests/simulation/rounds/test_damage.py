"""One bit flips in a coordinator's folder."""

from collections import Counter

import pytest

from support import flip_a_bit, lines_with, wait_until
from support.sparse import Net, kept, same_bits
from support.tasks import chat_task
from swarmpulse import ConfigError
from swarmpulse.peers.observer.display import line
from swarmpulse.swarm.rounds.chain.chain import Chain
from swarmpulse.swarm.rounds.chain.files import shards_of

PER_SHARD = 16


@pytest.fixture
def task(tmp_path, monkeypatch):
    monkeypatch.setattr("swarmpulse.peers.training.data.corpus.SHARD_TOKENS", 48 * PER_SHARD)
    return chat_task(tmp_path, chats=4 * PER_SHARD)


def damage_shards(coordinator, count=1):
    chain = Chain.load(coordinator.state_dir / "steps")
    shards = shards_of(chain.store, chain.info)[:count]
    for shard in shards:
        flip_a_bit(chain.store.folder / shard)
    return shards


@pytest.mark.parametrize("source", ["the organiser's files", "another node"])
def test_a_damaged_shard_is_mended(coordinate, stand_by, volunteer, task, tmp_path, source):
    coordinator = coordinate(task=task, max_steps=8)
    if source == "another node":
        (tmp_path / "chats.jsonl").unlink()
        standby = stand_by(*coordinator.addresses)
        coordinator.add_standby(standby.id)
        wait_until(lambda: (standby.state_dir / "steps/head.json").exists())
    (shard,) = damage_shards(coordinator)
    peer = volunteer(coordinator)
    assert peer.wait() and coordinator.wait(60) and set(peer.seen) == set(range(4 * PER_SHARD))
    wait_until(lambda: f"came back from {source}" in line(coordinator.status()))
    assert (coordinator.state_dir / "steps/damaged" / shard).exists()


def test_a_shard_that_nobody_has_is_named_and_skipped(coordinate, volunteer, task, tmp_path):
    coordinator = coordinate(task=task, max_steps=12)
    chat_task(tmp_path, chats=3)
    damage_shards(coordinator)
    peer = volunteer(coordinator)
    assert peer.wait() and coordinator.wait(60)
    assert len(seen := Counter(peer.seen)) == 3 * PER_SHARD and min(seen.values()) >= 3
    assert "number 0 is damaged and nobody has a copy, so its sequences are skipped" in line(coordinator.status())
    assert len(Chain.load(coordinator.state_dir / "steps").returned) <= 3


def test_with_no_data_left_the_status_blames_that(coordinate, volunteer, task, tmp_path):
    coordinator = coordinate(task=task)
    (tmp_path / "chats.jsonl").unlink()
    damage_shards(coordinator, 4)
    volunteer(coordinator)
    wait_until(lambda: "waits for the run's data to be restored" in (coordinator.status().bottleneck or ""))


@pytest.mark.parametrize("file", ["step", "change", "head.json", "all but the checkpoints"])
def test_a_run_starts_again_and_rolls_back_after_damage(sparse_run, trainee, file, log):
    with sparse_run(max_steps=5, checkpoint_every=3) as first:
        assert trainee(first).wait() and first.wait(60)
    final, steps = {name: each.clone() for name, each in kept(first.state_dir).items()}, first.state_dir / "steps"
    chain = Chain.load(steps)
    blobs = {"step": [chain.link.digest], "change": chain.link.step.change.parts, "head.json": []}
    for digest in blobs.get(file, [chain.head.snapshot, chain.link.step.model, *chain.info.constants.parts]):
        flip_a_bit(chain.store.folder / digest)
    if file == "head.json":
        (steps / file).write_bytes((steps / file).read_bytes()[:20])
    again = sparse_run()
    assert again.wait(60) and lines_with(log, "No step was lost")
    assert all(each.equal(final[name]) for name, each in kept(again.state_dir).items())
    assert again.status().warnings and len(list((steps / "damaged").iterdir())) >= 2
    again.rollback(3)
    wait_until(lambda: again.status().model_step == 3)
    again.extend(max_steps=7)
    late = trainee(again)
    assert late.wait() and again.wait(60) and same_bits(late.model, kept(again.state_dir))


def test_rollback_works_on_a_damaged_run_whose_coordinator_is_down(sparse_run, trainee, machine):
    with sparse_run(max_steps=5) as first:
        assert trainee(first).wait() and first.wait(60)
    chain = Chain.load(first.state_dir / "steps")
    flip_a_bit(chain.store.folder / chain.link.digest)
    flip_a_bit(first.state_dir / "checkpoints/latest/chain.json", 0)
    machine.run("rollback", "--to_step", 2, "--state_dir", first.state_dir)
    assert Chain.load(first.state_dir / "steps").head.step == 2


def test_a_running_coordinator_goes_on_from_memory(sparse_run, trainee):
    coordinator = sparse_run()
    early = trainee(coordinator)
    wait_until(lambda: early.step >= 3)
    coordinator.pause()
    wait_until(lambda: [each.state for each in coordinator.status().peers] == ["paused"])
    chain = Chain.load(coordinator.state_dir / "steps")
    for digest in *chain.link.step.change.parts, chain.head.snapshot:
        flip_a_bit(chain.store.folder / digest)
    late = trainee(coordinator, Net(seed=1))
    assert late.first_step >= chain.head.step
    coordinator.resume()
    coordinator.stop(at_step=late.first_step + 4)
    assert early.wait() and late.wait() and coordinator.wait(60)
    assert same_bits(early.model, late.model.state_dict())
    wait_until(lambda: "No step was lost" in line(coordinator.status()))
    assert "undone" not in coordinator.status().samples_dropped


def test_a_damaged_step_before_the_newest_snapshot_costs_nothing(sparse_run, trainee):
    with sparse_run(max_steps=34) as first:
        assert trainee(first).wait() and first.wait(60)
    chain = Chain.load(first.state_dir / "steps")
    flip_a_bit(chain.store.folder / next(digest for digest, step in chain.recent_steps(8).items() if step == 30))
    again = sparse_run()
    again.extend(max_steps=36)
    late = trainee(again)
    assert late.first_step == 34 and late.wait() and again.wait(60)


@pytest.mark.parametrize("role", ["coordinator", "peer"])
def test_a_full_disk_at_a_start_is_named_and_the_next_start_works(world, sparse_run, trainee, join, tmp_path, role):
    with sparse_run(max_steps=5) as first:
        assert trainee(first, state_dir=tmp_path / "peer").wait() and first.wait(60)
    flip_a_bit(first.state_dir / "steps/blobs" / Chain.load(first.state_dir / "steps").link.digest)
    other = sparse_run("other")
    start = sparse_run if role == "coordinator" else lambda: join(other, state_dir=tmp_path / "peer", run_id="other")
    world.process.machine.disk_full = True
    with pytest.raises(ConfigError, match=r"No space left on device\. Free some space"):
        start()
    world.process.machine.disk_full = False
    assert start() and (role == "peer" or Chain.load(first.state_dir / "steps").head.step == 5)
