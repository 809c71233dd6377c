"""What every `WeightSync` promises, between real processes."""

import signal

import psutil
import pytest
import torch

import swarmpulse
from support import METHODS, wait_until

TASK = {"target_batch_size": 64, "timing": {"matchmaking_time": 1, "averaging_timeout": 5}}


@pytest.fixture(params=METHODS)
def coordinator(request, coordinate):
    return coordinate(task=TASK, model=torch.nn.Linear(4, 1) if request.param == "sparse" else None)


def await_steps(coordinator, count):
    goal = (coordinator.status().step or 0) + count
    wait_until(lambda: (coordinator.status().step or 0) >= goal)


def states(coordinator):
    return sorted(peer.state for peer in coordinator.status().peers)


def test_peers_pause_resume_and_stop_at_the_agreed_step_with_equal_weights(coordinator, averaging, machine):
    first = averaging(coordinator, fault="sometimes_nan")
    wait_until(lambda: states(coordinator) == ["training"])
    peers = [first, averaging(coordinator, client_mode=True)]
    for peer in peers:
        peer.wait_for("shared step")
    coordinator.pause()
    wait_until(lambda: states(coordinator) == ["paused"] * 2)
    coordinator.resume()
    await_steps(coordinator, 2)
    coordinator.stop()
    assert [peer.wait() for peer in peers] == [0, 0]
    agreed = coordinator._context.database.orders().stop.at_step
    assert peers[0].result == peers[1].result
    assert (peers[0].result["step"], peers[0].result["finite"]) == (agreed, True)
    assert "Skipped a batch whose gradient is not finite" in peers[0].err
    assert (machine.survivors(), machine.litter()) == ([], [])


@pytest.mark.slow
def test_a_peer_outlives_another_and_its_own_network_process_and_obeys_ctrl_c(coordinator, averaging, machine):
    staying = averaging(coordinator, name="staying")
    await_steps(coordinator, 1)
    vanishing = averaging(coordinator)
    vanishing.wait_for("shared step")
    vanishing.popen.kill()
    await_steps(coordinator, 2)
    (daemon,) = [each for each in psutil.Process(staying.popen.pid).children(recursive=True) if each.name() == "p2pd"]
    daemon.kill()
    await_steps(coordinator, 3)
    staying.popen.send_signal(signal.SIGINT)
    assert staying.wait() == 130
    wait_until(lambda: not machine.survivors())
    assert machine.litter() == []


@pytest.mark.parametrize(("fault", "code", "ending"), [("always_nan", 4, "diverged"), ("raise", 1, "failed")])
def test_a_failing_peer_exits_and_tells_the_swarm(coordinator, averaging, machine, fault, code, ending):
    assert averaging(coordinator, fault=fault).wait() == code
    wait_until(lambda: [peer.ending for peer in coordinator.status().peers] == [ending])
    assert (machine.survivors(), machine.litter()) == ([], [])


def test_a_latecomer_gets_the_runs_weights_and_another_model_gets_one_error(coordinator, averaging, join):
    averaging(coordinator)
    await_steps(coordinator, 2)
    with join(coordinator) as peer:
        with pytest.raises(swarmpulse.ConfigError, match=r"weight of shape \[1, 5\] where the run has weight of shape"):
            peer.optimizer(torch.nn.Linear(5, 1))
        optimizer = peer.optimizer(torch.nn.Linear(4, 1))
        assert isinstance(optimizer, torch.optim.Optimizer) and optimizer.local_epoch >= 2
        assert optimizer.state_dict()["state"]["local_epoch"] == optimizer.local_epoch
