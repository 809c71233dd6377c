"""Every sample that a peer computes is in the model, pending, or dropped for a cause that the status names."""

import errno
import time
from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file

from support import lines_with, wait_until
from support.sparse import TASK, Net, kept, same_bits
from support.tasks import chat_task
from swarmpulse.peers.coordinator.store.run_store import RunStore
from swarmpulse.peers.observer.display import line
from swarmpulse.swarm.control.orders import Halt
from swarmpulse.swarm.rounds.chain import chain
from swarmpulse.swarm.rounds.peer import assigned_data as hand
from swarmpulse.swarm.rounds.peer import error_buffer, uploader
from swarmpulse.swarm.rounds.peer.sync import SparseSync
from swarmpulse.swarm.runtime.errors import NodeDown, SwarmpulseError


def take_batches(peer, optimizer, model, count):
    for _ in range(count):
        model(torch.randn(8, 4)).backward()
        optimizer.step(batch_size=8)
        optimizer.zero_grad()
        peer.report(step=optimizer.local_epoch, samples=8)


def settled(coordinator):
    status = wait_until(lambda: (found := coordinator.status()).active_peers == 0 and found)
    assert status.samples_total == status.samples_accepted + status.samples_pending + sum(
        status.samples_dropped.values()
    )
    return status


@pytest.mark.parametrize("most_spans", [1024, 24])
def test_steps_of_many_small_deals_lose_nothing(coordinate, volunteer, tmp_path, monkeypatch, most_spans):
    """Peers that are dealt a sequence or two at a time are like those of a step that takes an hour."""
    monkeypatch.setattr(hand, "_SUPPLY", 0)
    monkeypatch.setattr(hand, "_SHARE_OF_UNSENT", 10**6)
    monkeypatch.setattr(error_buffer, "MAX_SPANS", most_spans)
    spans_sent, pack = [], uploader.pack_update
    monkeypatch.setattr(uploader, "pack_update", lambda *given: spans_sent.append(len(given[0].spans)) or pack(*given))
    coordinator = coordinate(task=chat_task(tmp_path, chats=900, target_batch_size=300), max_steps=2)
    coordinator.pause()
    peers = [volunteer(coordinator, batch_size=1) for _ in range(3)]
    coordinator.resume()
    assert all(each.wait() for each in peers) and coordinator.wait(60)
    status = settled(coordinator)
    assert max(spans_sent) > 16 if most_spans > 32 else max(spans_sent) <= most_spans
    assert status.samples_accepted >= 600 and status.samples_dropped.keys() <= {"ended", "newcomer"}
    assert status.samples_dropped.get("newcomer", 0) <= 3


def test_pending_work_shows_and_outlasts_a_restart_with_the_optimizers_state(
    sparse_run, trainee, join, machine, tmp_path
):
    with sparse_run() as first:
        with closing(trainee(first)) as early:
            wait_until(lambda: early.step >= 3)
        first.tune(target_batch_size=10**4)
        model = Net()
        with closing(peer := join(first, client_mode=True, state_dir=tmp_path / "late")):
            take_batches(peer, peer.optimizer(model), model, 5)
            wait_until(lambda: any(each.id == peer.id and each.samples_pending == 40 for each in first.status().peers))
            peer.controller.causes.add(Halt("interrupted", "Ctrl-C"))
        before = settled(first)
        rule = first._refresh._keeper._maker.rule
    assert before.samples_pending >= 40 and f"pending {before.samples_pending}" in line(before)
    assert machine.status("--state_dir", first.state_dir)["samples_pending"] == before.samples_pending

    again = sparse_run()
    restored = again._refresh._keeper._maker.rule
    assert restored.steps_taken == rule.steps_taken >= 3 and rule.unpublished.any()
    assert all(map(torch.equal, restored.state.values(), rule.state.values()))
    again.tune(target_batch_size=40)
    after = wait_until(lambda: (found := again.status()).model_step > before.model_step and found)
    assert after.samples_accepted == before.samples_accepted + before.samples_pending


def test_a_restart_of_the_coordinator_deals_nobodys_pending_work_again(coordinate, volunteer, tmp_path):
    task = chat_task(tmp_path, chats=900, target_batch_size=10**4)
    with coordinate(task=task) as first:
        peers = [volunteer(first, batch_size=1, duty_cycle=0.3) for _ in range(2)]
        wait_until(lambda: all(len(each.seen) > 20 for each in peers))
    again = coordinate(task=task, host_maddrs=None)
    counts = [len(each.seen) for each in peers]
    wait_until(lambda: all(len(each.seen) > count + 150 for each, count in zip(peers, counts, strict=True)))
    again.stop(now=True)
    assert all(each.wait() for each in peers) and again.wait(60)
    status = settled(again)
    assert status.samples_dropped.keys() <= {"ended"} and status.samples_accepted >= status.samples_total - 2


def test_a_full_disk_at_the_close_of_a_step_loses_no_update(sparse_run, trainee, monkeypatch, log):
    def write_head(*given):
        if next(writes) in (2, 3):
            raise OSError(errno.ENOSPC, "No space left on device")
        write(*given)

    coordinator, writes, write = sparse_run(max_steps=5), iter(range(10**6)), chain.write_head
    monkeypatch.setattr(chain, "write_head", write_head)
    assert trainee(coordinator).wait() and coordinator.wait(60) and lines_with(log, "No space left")
    assert settled(coordinator).samples_dropped.keys() <= {"ended"}
    assert coordinator._refresh._keeper._maker.rule.steps_taken == 5


@pytest.mark.parametrize("arrives", [False, True])
def test_an_update_is_sent_again_after_a_failure_and_counts_once(sparse_run, trainee, monkeypatch, arrives):
    def upload_part(*given):
        if next(uploads) not in (1, 4):
            return upload(*given)
        if arrives:
            upload(*given)
        raise NodeDown("the network process has died")

    coordinator, uploads, upload = sparse_run(max_steps=6), iter(range(10**6)), uploader.upload_part
    monkeypatch.setattr(uploader, "upload_part", upload_part)
    assert trainee(coordinator).wait() and coordinator.wait(60) and next(uploads) > 5
    status = settled(coordinator)
    assert status.samples_dropped.keys() <= {"ended"} and status.samples_accepted == status.peers[0].samples_delivered


def test_a_report_from_a_peer_that_is_closing_is_not_taken_for_its_goodbye(sparse_run, join, monkeypatch):
    """The coordinator ends on the goodbye, so that must hold the peer's last account."""

    def close_slowly(sync):
        peer.report_metrics({"closing": 1})
        wait_until(lambda: coordinator.status().peers[0].user_metrics)
        assert not coordinator.wait(0) and not coordinator.status().samples_dropped
        close(sync)

    coordinator, model, close = sparse_run(), Net(), SparseSync.close
    monkeypatch.setattr(SparseSync, "close", close_slowly)
    with closing(peer := join(coordinator, client_mode=True)):
        optimizer = peer.optimizer(model)
        wait_until(lambda: coordinator.status().peers)
        coordinator.stop(now=True)
        wait_until(peer.should_stop)
        take_batches(peer, optimizer, model, 1)
    assert coordinator.wait(60) and settled(coordinator).samples_dropped == {"ended": 8}


@pytest.mark.parametrize("paused", [False, True])
def test_a_stop_in_the_middle_of_a_step_puts_its_work_into_a_last_one(sparse_run, trainee, paused):
    coordinator = sparse_run(task=TASK | {"target_batch_size": 10**5})
    peers = [trainee(coordinator) for _ in range(2)]
    wait_until(lambda: (coordinator.status().samples_pending or 0) > 200)
    if paused:
        coordinator.pause()
        wait_until(lambda: {each.state for each in coordinator.status().peers} == {"paused"})
    coordinator.stop(now=True)
    assert all(each.wait() for each in peers) and coordinator.wait(60)
    status = settled(coordinator)
    assert status.model_step == 1 and status.samples_accepted >= status.samples_total - 16  # a batch each
    assert all(same_bits(each.model, kept(coordinator.state_dir)) for each in peers)
    assert not same_bits(Net(), kept(coordinator.state_dir))


def test_work_that_a_rollback_undoes_is_named(sparse_run, trainee):
    coordinator = sparse_run(max_steps=6)
    assert trainee(coordinator).wait() and coordinator.wait(60)
    before = settled(coordinator)
    coordinator.rollback(2)
    wait_until(lambda: coordinator.status().model_step == 2)
    status = settled(coordinator)
    assert status.samples_dropped["undone"] == before.samples_accepted - status.samples_accepted > 0
    assert "a rollback" in line(status)
    with closing(RunStore(coordinator.state_dir, None)) as store:
        wait_until(lambda: store.status().samples_dropped == status.samples_dropped)


def test_a_cosine_run_that_is_extended_learns_on(sparse_run, trainee):
    task = TASK | {"optimizer": {"learning_rate": 0.003, "schedule": "cosine"}}
    with sparse_run(task=task, max_steps=4) as coordinator:
        assert trainee(coordinator).wait() and coordinator.wait(60)
        coordinator.extend(max_steps=12)
    again = sparse_run(task=task, max_steps=4)
    before = load_file(again.state_dir / "checkpoints/final/model.safetensors")["first.weight"].clone()
    late = trainee(again)
    assert late.wait() and again.wait(60) and late.peer.spec.optimizer.total_steps == 12
    assert (kept(again.state_dir)["first.weight"] - before).norm() > (before - Net().first.weight).norm() / 2


def test_peers_stay_newcomers_while_the_checker_fails_and_the_status_says_so(coordinate, volunteer, tmp_path):
    def fail(*_):
        raise SwarmpulseError("it has no memory")

    coordinator = coordinate(task=chat_task(tmp_path))
    checker = coordinator._refresh._keeper._checker
    checker._process.ask = fail
    peer = volunteer(coordinator).peer
    wait_until(lambda: (status := coordinator.status()).model_step > 12 and "cannot be recomputed" in line(status))
    assert checker.trust.proven == set()
    del checker._process.ask
    wait_until(lambda: checker.trust.proven == {peer.id} and not coordinator.status().warnings)


def test_the_status_names_the_doubt_between_two_peers_that_nothing_can_settle(sparse_run, trainee):
    coordinator, faint = sparse_run(), Net()
    for each in faint.parameters():
        if each.requires_grad:
            each.register_hook(lambda gradient: gradient / 65_536)
    first = trainee(coordinator, faint)
    wait_until(lambda: first.step > 2)
    second = trainee(coordinator)
    doubt = f"The updates of {second.peer.id} are over 100 times as large as those of {first.peer.id}"
    wait_until(lambda: doubt in line(coordinator.status()))


def test_an_update_that_reaches_a_coordinator_which_has_just_restarted_is_signed_anew(sparse_run, trainee, monkeypatch):
    def upload_part(*given):
        if next(uploads) == 3:
            coordinators[0].close()
            coordinators.append(sparse_run(max_steps=6, host_maddrs=None))
            time.sleep(5)  # for the redial
        return upload(*given)

    coordinators, uploads, upload = [sparse_run(max_steps=6)], iter(range(10**6)), uploader.upload_part
    monkeypatch.setattr(uploader, "upload_part", upload_part)
    peer = trainee(coordinators[0])
    assert peer.wait() and coordinators[1].wait(60)
    assert settled(coordinators[1]).samples_dropped.keys() <= {"ended"}


@pytest.mark.parametrize("arrives", [False, True])
def test_an_update_without_a_verdict_counts_once_although_a_step_and_a_restart_come_between(
    sparse_run, trainee, monkeypatch, arrives
):
    def upload_part(node, *given):
        if node is not slow.peer.participant.member.node or next(uploads) != 2:
            return upload(node, *given)
        if arrives:
            upload(node, *given)
        step = coordinators[0].status().model_step
        wait_until(lambda: coordinators[0].status().model_step > step)
        coordinators[0].close()
        coordinators.append(sparse_run(max_steps=8, host_maddrs=None))
        time.sleep(5)  # for the redial
        return None

    coordinators, uploads, upload = [sparse_run(max_steps=8)], iter(range(10**6)), uploader.upload_part
    slow, other = (trainee(coordinators[0], batch_time=1) for _ in range(2))
    monkeypatch.setattr(uploader, "upload_part", upload_part)
    assert slow.wait() and other.wait() and coordinators[1].wait(60)
    status = settled(coordinators[1])
    assert status.samples_dropped.keys() <= {"ended", "newcomer"}
    assert status.samples_accepted + sum(status.samples_dropped.values()) == status.samples_total
