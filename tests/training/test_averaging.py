"""`peer.optimizer` between real processes."""

import signal

import pytest
import torch

from support import LOOPBACK, ROOT, wait_until

TASK = {"target_batch_size": 64, "timing": {"matchmaking_time": 1, "averaging_timeout": 5}}


def test_peers_stop_at_the_agreed_step_with_equal_finite_weights(coordinate, averaging, machine):
    coordinator = coordinate(task=TASK)
    peers = [averaging(coordinator, fault="sometimes_nan"), averaging(coordinator, client_mode=True)]
    for peer in peers:
        peer.wait_for("group of 2")
    coordinator.stop()
    assert [peer.wait() for peer in peers] == [0, 0]
    agreed = coordinator._database.orders().stop.at_step
    assert peers[0].result == peers[1].result
    assert (peers[0].result["step"], peers[0].result["finite"]) == (agreed, True)
    assert "Skipped a batch whose gradient is not finite" in peers[0].err
    assert (machine.survivors(), machine.litter()) == ([], [])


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


@pytest.mark.parametrize(("fault", "code", "ending"), [("always_nan", 4, "diverged"), ("raise", 1, "failed")])
def test_a_failing_peer_exits_and_tells_the_swarm(coordinate, averaging, machine, fault, code, ending):
    coordinator = coordinate(task=TASK)
    assert averaging(coordinator, fault=fault).wait() == code
    wait_until(lambda: [peer.ending for peer in coordinator.status().peers] == [ending])
    assert (machine.survivors(), machine.litter()) == ([], [])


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
    coordinator = machine.swarmpulse(
        "coordinator", "--config", ROOT / "examples/run.toml", "--max_steps", 30, "--host_maddrs", LOOPBACK
    )
    peer = machine.python(ROOT / "examples/plain_loop.py", *coordinator.join_arguments()[1:], "--host_maddrs", LOOPBACK)
    assert (peer.wait(), coordinator.wait()) == (0, 0)
    assert torch.load(machine.folder / "model.pt")["2.weight"].isfinite().all()
    status = machine.status()
    assert (status["step"], status["state"]) == (30, "stopped")
    assert status["loss"] < 1


def test_a_peer_that_averages_one_step_behind_catches_up_and_nobody_waits_for_it(coordinate, averaging):
    coordinator = coordinate(task=TASK | {"timing": {"matchmaking_time": 1, "averaging_timeout": 3600}})
    ahead = averaging(coordinator)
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
    fresh = averaging(coordinator)
    client.wait_for("It trains alone, so that nothing is lost")
    coordinator.stop(now=True)
    assert (client.wait(), fresh.wait()) == (0, 0)
    assert client.result["step"] >= fresh.result["step"] + 10


def test_a_client_that_is_a_step_ahead_of_its_group_falls_back_in_line(coordinate, join):
    optimizer = join(coordinate(task=TASK), client_mode=True).optimizer(torch.nn.Linear(1, 1))
    optimizer.state_averager.local_epoch = 6
    optimizer._compare_steps([optimizer._own_step(), [5, True], None])
    assert (optimizer.local_epoch, optimizer.group_size) == (5, 3)
