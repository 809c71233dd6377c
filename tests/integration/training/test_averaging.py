"""`peer.optimizer` between real processes."""

import copy
import signal
from functools import partial

import pytest
import torch
from hivemind.optim.power_sgd_averager import PowerSGDGradientAverager

from support import LOOPBACK, ROOT, lines_with, wait_until
from swarmpulse.swarm.allreduce.peer import donors
from swarmpulse.swarm.protocol.credentials import Credentials
from swarmpulse.swarm.runtime.state_folder import StateFolder

TASK = {"target_batch_size": 64, "timing": {"matchmaking_time": 1, "averaging_timeout": 5}}


@pytest.mark.slow
def test_peers_whose_weights_differ_at_the_end_settle_on_one_set(coordinate, averaging):
    coordinator = coordinate(task=TASK | {"timing": TASK["timing"] | {"average_state_every": 1000}})
    peers = [averaging(coordinator, fault="drift"), averaging(coordinator)]
    for peer in peers:
        peer.wait_for("group of 2")
    wait_until(lambda: "weights_differ" in coordinator.status().flagged)
    coordinator.stop(now=True)
    assert [peer.wait() for peer in peers] == [0, 0]
    assert peers[0].result == peers[1].result


@pytest.mark.parametrize("settling", [False, True])
@pytest.mark.slow
def test_a_peer_that_waits_for_a_dead_one_still_obeys_ctrl_c(coordinate, averaging, machine, settling):
    coordinator = coordinate(task=TASK | {"timing": {"matchmaking_time": 1, "averaging_timeout": 3600}})
    waiting, vanishing = averaging(coordinator, name="waiting"), averaging(coordinator)
    waiting.wait_for("group of 2")
    vanishing.popen.kill()
    wait_until(lambda: all(peer.samples_per_second is None for peer in coordinator.status().peers))
    if settling:
        coordinator.stop(now=True)
        waiting.wait_for("Stopping")
    waiting.popen.send_signal(signal.SIGINT)
    assert waiting.wait() == (0 if settling else 130)
    assert (
        "Not every peer confirmed" in waiting.err
    ) == settling  # it did not wait for the dead one's record to expire
    wait_until(lambda: not machine.survivors())
    assert machine.litter() == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"grad_averager_factory": partial(PowerSGDGradientAverager, averager_rank=1, request_timeout=0.5)}]
)
def test_a_failed_round_steps_on_the_peers_own_gradients(coordinate, join, options):
    def optimizer_of(peer, model):
        model.load_state_dict({"weight": torch.tensor([[7.0]]), "bias": torch.tensor([0.0])})
        return peer.optimizer(model, partial(torch.optim.SGD, lr=0.5), batch_size_per_step=64, **options)

    coordinator, model = coordinate(task=TASK), torch.nn.Linear(1, 1)
    with join(coordinator) as peer, join(coordinator) as idle:
        optimizer, absent = optimizer_of(peer, model), optimizer_of(idle, torch.nn.Linear(1, 1))
        for each in optimizer, absent:
            each.tracker.report_local_progress(0, samples_accumulated=1)
        wait_until(lambda: optimizer.tracker.global_progress.num_peers == 2)
        model(torch.ones(1)).backward()
        optimizer.step()
        assert (optimizer.failed_rounds, model.weight.item()) == (1, 6.5)


def test_weights_loaded_after_the_optimizer_was_made_are_kept(coordinate, join):
    model, on_sigint = torch.nn.Linear(1, 1), signal.getsignal(signal.SIGINT)
    with join(coordinate(task=TASK)) as peer:
        optimizer = peer.optimizer(model, lambda params: torch.optim.SGD(params, lr=0.5), batch_size_per_step=64)
        assert signal.getsignal(signal.SIGINT) is not signal.SIG_IGN
        model.load_state_dict({"weight": torch.tensor([[7.0]]), "bias": torch.tensor([0.0])})
        model(torch.ones(1)).backward()
        optimizer.step()
    assert (optimizer.local_epoch, model.weight.item()) == (1, 6.5)
    assert signal.getsignal(signal.SIGINT) == on_sigint


def test_the_plain_loop_example(machine):
    coordinator = machine.python(
        ROOT / "examples/plain_loop.py", "--coordinate", "--max_steps", 30, "--host_maddrs", LOOPBACK
    )
    peer = machine.python(ROOT / "examples/plain_loop.py", *coordinator.join_arguments()[1:], "--host_maddrs", LOOPBACK)
    assert (peer.wait(), coordinator.wait()) == (0, 0)
    assert torch.load(machine.folder / "model.pt")["2.weight"].isfinite().all()
    status = machine.status()
    assert (status["step"], status["state"]) == (30, "stopped")
    assert status["loss"] < 1


@pytest.mark.slow
def test_a_peer_that_averages_one_step_behind_catches_up_and_nobody_waits_for_it(coordinate, averaging):
    coordinator = coordinate(task=TASK | {"timing": {"matchmaking_time": 1, "averaging_timeout": 3600}})
    ahead = averaging(coordinator)
    ahead.wait_for("group of 1")  # a client that came before it could not send it the weights
    behind = averaging(coordinator, fault="slip", client_mode=True)
    behind.wait_for("slipped")
    downloads, rounds = behind.err.count("Finished downloading"), ahead.out.count("group of 2")
    wait_until(lambda: behind.err.count("Finished downloading") > downloads)
    wait_until(lambda: ahead.out.count("group of 2") >= rounds + 3)


@pytest.mark.slow
def test_a_client_that_is_far_ahead_keeps_its_work_when_a_fresh_peer_joins(coordinate, averaging):
    coordinator = coordinate(task=TASK | {"target_batch_size": 16})
    client = averaging(coordinator, client_mode=True)
    wait_until(lambda: (coordinator.status().step or 0) >= 10)
    refused = averaging(coordinator)
    assert refused.wait() == 3 and "nobody can send its weights. Only clients train" in refused.err
    fresh = averaging(coordinator, start_over=True)
    client.wait_for("It trains alone, so that nothing is lost")
    coordinator.stop(now=True)
    assert (client.wait(), fresh.wait()) == (0, 0)
    assert client.result["step"] >= fresh.result["step"] + 10


def test_a_client_that_is_a_step_ahead_of_its_group_falls_back_in_line(coordinate, join):
    optimizer = join(coordinate(task=TASK), client_mode=True).optimizer(torch.nn.Linear(1, 1))
    optimizer.state_averager.local_epoch = 6
    optimizer._compare_steps([optimizer._own_step(), [5, True], None])
    assert (optimizer.local_epoch, optimizer.group_size) == (5, 3)


def test_nobody_downloads_the_starting_weights_that_it_has(coordinate, join, log):
    coordinator = coordinate(task=TASK)
    first, same, other = (torch.nn.Linear(4, 1) for _ in range(3))
    same.load_state_dict(first.state_dict())
    peer = join(coordinator)
    peer.optimizer(first)
    wait_until(lambda: peer._link.participant.member.node.dht.get("run_state_averager.all_averagers", latest=True))
    join(coordinator, client_mode=True).optimizer(same)
    assert not any("downloading" in line for line in log)
    join(coordinator, client_mode=True).optimizer(other)
    assert torch.equal(other.weight, first.weight) and any("Finished downloading step 0" in line for line in log)


def test_nobody_downloads_them_from_a_peer_that_is_still_building_its_optimizer(coordinate, join, log):
    coordinator = coordinate(task=TASK)
    model = torch.nn.Linear(4, 1)
    same = copy.deepcopy(model)
    slow, quick = join(coordinator), join(coordinator, client_mode=True)

    def build_after_the_other_has_started(**options):
        wait_until(lambda: options["dht"].get("run_state_averager.all_averagers", latest=True))
        quick.optimizer(same)
        return PowerSGDGradientAverager(averager_rank=1, request_timeout=0.5, **options)

    slow.optimizer(model, grad_averager_factory=build_after_the_other_has_started)
    assert not any("downloading" in line for line in log)


def test_a_download_that_breaks_is_told_and_the_next_brings_the_weights(coordinate, join, log, monkeypatch):
    async def breaking(*arguments, **options):
        monkeypatch.setattr(donors, "receive_state", receive_state)
        raise ConnectionError("the link broke")

    coordinator = coordinate(task=TASK)
    first, other = (torch.nn.Linear(4, 1) for _ in range(2))
    for model in first, copy.deepcopy(first):
        join(coordinator).optimizer(model)
    dht = join(coordinator)._link.participant.member.node.dht
    wait_until(lambda: (found := dht.get("run_state_averager.all_averagers", latest=True)) and len(found.value) == 2)
    receive_state = donors.receive_state
    monkeypatch.setattr(donors, "receive_state", breaking)
    join(coordinator, client_mode=True).optimizer(other)
    assert lines_with(log, "Could not download the weights", "the link broke")
    assert torch.equal(other.weight, first.weight)


@pytest.mark.slow
@pytest.mark.parametrize("compression", ["float16", "uniform8bit"])
def test_compressed_gradients_are_averaged(coordinate, averaging, compression):
    coordinator = coordinate(task=TASK | {"compression": compression})
    peers = [averaging(coordinator), averaging(coordinator)]
    wait_until(lambda: all(peer.out.count("group of 2") >= 3 for peer in peers))
    coordinator.stop()
    assert [peer.wait() for peer in peers] == [0, 0]
    assert peers[0].result == peers[1].result and peers[0].result["finite"]


def test_the_organiser_hears_when_all_reduce_cannot_work(coordinate, join, log):
    large = {"model": {"config": {"model_type": "gpt2", "n_layer": 6, "vocab_size": 50257}}}
    coordinator = coordinate(task=large | {"sync": {"method": "allreduce"}})
    assert any(
        "81,224,448 parameters: each peer uploads 650MB a step or more, and needs 43 Mbit/s" in each for each in log
    )
    assert any(line.startswith("A home link has about 10 Mbit/s") and "sparse" in line for line in log)
    for _ in range(2):
        join(coordinator, client_mode=True).optimizer(torch.nn.Linear(1, 1))
    wait_until(lambda: any(line.startswith("Only clients have joined") and "sparse" in line for line in log))


def test_a_peer_that_joined_before_its_run_does_not_all_reduce_in_a_sparse_one(sparse_run, start_node, join, tmp_path):
    seeds = start_node().addresses()
    (tmp_path / "run").mkdir()
    owner = Credentials(StateFolder(tmp_path / "run")).identity()
    peer = join(seeds, run_id="run", coordinator=owner.id)
    peer.optimizer(torch.nn.Linear(1, 1))
    sparse_run(initial_peers=seeds)
    wait_until(peer.should_stop)
    assert (peer.exit_code, peer.should_save) == (3, False) and "sparse" in peer.reason
