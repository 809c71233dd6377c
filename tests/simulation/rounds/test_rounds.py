"""Sparse rounds between real nodes. Every peer here is a client."""

import json
import re
import threading
import time

import pytest
import torch

import swarmpulse
from support import wait_until
from support.sparse import Net, accepted, kept, row_of, same_bits
from swarmpulse.swarm.dht.node import Node
from swarmpulse.swarm.network import blob_fetcher
from swarmpulse.swarm.rounds.optimizers.step_rule import StepRule
from swarmpulse.swarm.runtime import progress_bar


def await_steps(trainee, count):
    goal = trainee.step + count
    wait_until(lambda: trainee.step >= goal)


@pytest.mark.parametrize("same_start", [True, False])
def test_only_a_peer_that_lacks_the_starting_weights_downloads_them(sparse_run, join, same_start):
    coordinator = sparse_run(model=Net(width=512))
    model = Net(seed=0 if same_start else 1, width=512)
    with join(coordinator) as peer:
        peer.optimizer(model)
    assert same_bits(model, Net(width=512).state_dict())
    (row,) = wait_until(lambda: [each for each in coordinator.status().peers if each.state == "left"])
    size = 4 * 512 * 512
    assert row.bytes_received < size / 50 if same_start else row.bytes_received > size


@pytest.mark.parametrize(("steps", "news"), [(5, "Replayed steps 1 to 5."), (65, "Loaded the snapshot of step 64.")])
def test_a_latecomer_takes_the_smaller_download(sparse_run, trainee, join, log, steps, news):
    coordinator = sparse_run(max_steps=steps)
    first = trainee(coordinator)
    assert first.wait() == f"reached step {steps}"
    assert coordinator.wait(60)
    coordinator.extend(max_steps=steps + 3)
    model = Net()
    with join(coordinator) as peer:
        assert peer.optimizer(model).local_epoch == steps
    assert same_bits(model, kept(coordinator.state_dir)) and news in log

    last = trainee(coordinator, model)
    assert last.wait() == f"reached step {steps + 3}"
    assert coordinator.wait(60)
    assert same_bits(model, kept(coordinator.state_dir))


def test_a_peer_that_sleeps_holds_up_nobody_is_told_and_catches_up(sparse_run, trainee, log):
    coordinator = sparse_run()
    busy, sleeper = trainee(coordinator), trainee(coordinator)
    wait_until(lambda: accepted(coordinator, sleeper))
    sleeper.awake.clear()
    await_steps(busy, 25)
    before = accepted(coordinator, sleeper)
    sleeper.awake.set()
    wait_until(lambda: accepted(coordinator, sleeper) > before)
    assert any("went into no step: the swarm had moved on" in line for line in log)


def test_pause_and_checkpoint(sparse_run, trainee):
    coordinator = sparse_run()
    peer = trainee(coordinator)
    await_steps(peer, 2)
    coordinator.checkpoint()
    wait_until(lambda: peer.checkpoints == 1)
    coordinator.pause()
    wait_until(lambda: row_of(coordinator, peer).pause_reason == "the run is paused")
    info = coordinator.state_dir / "checkpoints/latest/swarmpulse.json"
    wait_until(lambda: json.loads(info.read_text())["step"] == coordinator.status().step >= peer.step)
    coordinator.resume()
    await_steps(peer, 3)
    coordinator.pause()
    wait_until(lambda: row_of(coordinator, peer).state == "paused")
    coordinator.stop()
    assert peer.wait() == "stopped by the organiser" and coordinator.wait(60)
    assert same_bits(peer.model, kept(coordinator.state_dir))


def test_at_the_time_limit_all_end_with_the_same_bits(sparse_run, trainee):
    coordinator = sparse_run()
    peers = [trainee(coordinator), trainee(coordinator)]
    await_steps(peers[0], 3)
    spec = coordinator._context.spec
    limit = coordinator.status().updated_at - spec.started_at + 102
    database = coordinator._context.database
    database.revise(spec.model_copy(update={"time_limit": limit, "pre_terminate_time": 100.0}), "a limit")
    assert [peer.wait() for peer in peers] == ["the time limit was reached"] * 2
    assert coordinator.wait(60)
    assert all(same_bits(peer.model, kept(coordinator.state_dir)) and peer.peer.exit_code == 124 for peer in peers)


def test_a_ban_keeps_a_peers_updates_out(sparse_run, trainee):
    coordinator = sparse_run()
    good, bad = trainee(coordinator), trainee(coordinator)
    wait_until(lambda: accepted(coordinator, bad))
    coordinator.ban(bad.peer.id)
    wait_until(lambda: bad.peer.controller.reason_to_hold() == "the organiser has banned this peer")
    await_steps(good, 3)
    credit = coordinator._context.database.accepted
    wait_until(lambda: coordinator.status().step >= good.step - 1)
    before = credit()[bad.peer.id]
    await_steps(good, 5)
    assert credit()[bad.peer.id] == before
    coordinator.ban(bad.peer.id, undo=True)
    wait_until(lambda: credit()[bad.peer.id] > before)


def test_a_model_in_bfloat16_loses_no_step(sparse_run, trainee):
    coordinator = sparse_run(model=Net().bfloat16(), max_steps=20)
    peer = trainee(coordinator, Net().bfloat16())
    assert peer.wait() == "reached step 20" and coordinator.wait(60)
    assert same_bits(peer.model, kept(coordinator.state_dir))


def test_weights_that_the_user_loads_later_give_way_to_the_runs(sparse_run, join, log):
    model = Net()
    with join(sparse_run()) as peer:
        optimizer = peer.optimizer(model, lambda params: torch.optim.SGD(params, 0.1), batch_size_per_step=8)
        model.load_state_dict(Net(seed=1).state_dict())
        model(torch.randn(8, 4)).backward()
        optimizer.step()
    assert same_bits(model, Net().state_dict())
    assert any("the coordinator steps task.optimizer, so these do nothing: ['optimizer']" in line for line in log)


def test_mistakes_with_a_model_are_named(coordinate, sparse_run, trainee):
    with pytest.raises(swarmpulse.ConfigError, match=r"takes a torch\.nn\.Module"):
        coordinate(model="distilgpt2")
    with pytest.raises(swarmpulse.ConfigError, match="model= is for sparse rounds"):
        sparse_run(task={"sync": {"method": "allreduce"}})
    with pytest.raises(swarmpulse.ConfigError, match="need parameters to train"):
        sparse_run(model=Net().requires_grad_(False))
    with sparse_run(max_steps=1) as coordinator:
        trainee(coordinator).wait()
        assert coordinator.wait(60)
    with pytest.raises(swarmpulse.ConfigError, match=r"it has norm\.weight of shape \[8\]"):
        sparse_run(model=Net(width=8))
    (coordinator.state_dir / "steps").rename(coordinator.state_dir / "elsewhere")
    with pytest.raises(swarmpulse.ConfigError, match="it held the run's model at step 1"):
        sparse_run()


def test_a_peer_that_joins_during_a_pause_over_a_slow_link_gets_the_weights(sparse_run, trainee, join, monkeypatch):
    coordinator = sparse_run()
    first = trainee(coordinator)
    await_steps(first, 10)
    coordinator.pause()
    wait_until(lambda: row_of(coordinator, first).state == "paused")
    fetch = Node.fetch_blobs
    monkeypatch.setattr(Node, "fetch_blobs", lambda *args: time.sleep(0.1) or fetch(*args))
    assert join(coordinator).optimizer(Net(seed=1)).local_epoch >= 10


def test_a_link_that_needs_longer_than_the_first_timeout_gets_the_weights_and_shows_its_progress(
    sparse_run, trainee, join, monkeypatch, log
):
    def slow_fetch(node, source, origin, digests, folder, timeout):
        if timeout < 0.3:
            time.sleep(timeout)
            return ["failed"] * len(digests)
        return fetch(node, source, origin, digests, folder, 60)

    coordinator = sparse_run()
    await_steps(first := trainee(coordinator), 10)
    coordinator.pause()
    wait_until(lambda: row_of(coordinator, first).state == "paused")
    fetch = Node.fetch_blobs
    monkeypatch.setattr(blob_fetcher, "_FIRST_TIMEOUT", 0.1)
    monkeypatch.setattr(progress_bar, "LOG_PERIOD", 0)
    monkeypatch.setattr(Node, "fetch_blobs", slow_fetch)
    assert join(coordinator).optimizer(Net(seed=1)).local_epoch >= 10
    assert any(re.fullmatch(r"Downloading .*: [\d.]+.?B of [\d.]+.?B\.", line) for line in log)


def test_a_step_that_takes_long_to_close_delays_no_decision_and_no_refresh(sparse_run, trainee, monkeypatch, stack):
    def slow_close(*arguments):
        is_closing.set()
        may_close.wait()
        return close_step(*arguments)

    is_closing, may_close, close_step = threading.Event(), threading.Event(), StepRule.close_step
    monkeypatch.setattr(StepRule, "close_step", slow_close)
    coordinator = sparse_run()
    peer = trainee(coordinator)
    stack.callback(may_close.set)
    wait_until(is_closing.is_set)
    coordinator.pause()
    wait_until(lambda: coordinator.status().state == row_of(coordinator, peer).state == "paused")
    assert peer.step == 0
    may_close.set()
    coordinator.resume()
    await_steps(peer, 2)


def test_a_skipped_batch_does_not_ruin_batch_norm_for_good(sparse_run, join):
    model = Net()
    with join(sparse_run()) as peer:
        optimizer = peer.optimizer(model, batch_size_per_step=32)
        for points in torch.full([8, 4], float("nan")), *torch.randn(4, 8, 4):
            model(points).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert optimizer.local_epoch >= 2 and model.norm.running_var.isfinite().all()
