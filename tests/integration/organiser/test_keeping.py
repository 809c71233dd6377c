"""The coordinator's own copies of the model, and what it sees of averaging."""

import json

import pytest
import torch
from safetensors.torch import load_file

from support import lines_with, wait_until
from swarmpulse.swarm.allreduce.peer.sync import AllReduceSync
from swarmpulse.swarm.protocol.fingerprint import fingerprint
from swarmpulse.swarm.sync.kept_models import KEPT

TASK = {"target_batch_size": 32, "timing": {"matchmaking_time": 1, "averaging_timeout": 5}}


@pytest.mark.slow
def test_invited_peers_average_and_the_coordinator_keeps_their_final_weights(coordinate, averaging, log):
    coordinator = coordinate(task=TASK, checkpoint_every=2, invite_only=True)
    first = averaging(coordinator, invitation=coordinator.invite("peer"))
    first.wait_for("group of 1")  # a client that came before it could not send it the weights
    peers = [first, averaging(coordinator, invitation=coordinator.invite("peer"), client_mode=True)]
    for peer in peers:
        peer.wait_for("group of 2")
    met = len(log)
    wait_until(lambda: sum(line.startswith("Kept the model") for line in log[met:]) > KEPT)
    assert coordinator.status().flagged == {}
    coordinator.stop()
    assert [peer.wait() for peer in peers] == [0, 0] and coordinator.wait(60)

    folder = coordinator.state_dir / "checkpoints"
    weights, info = load_file(folder / "final/model.safetensors"), (folder / "final/swarmpulse.json").read_text()
    assert fingerprint([weights["weight"], weights["bias"]]) == peers[0].result["weights"] == peers[1].result["weights"]
    assert json.loads(info)["step"] == peers[0].result["step"]
    assert len(list(folder.glob("step-*"))) == KEPT


def test_a_failed_download_disturbs_nothing(coordinate, join, log):
    coordinator = coordinate(task=TASK, checkpoint_every=1)
    peer = join(coordinator)
    optimizer = peer.optimizer(torch.nn.Linear(1, 1))
    optimizer.state_averager.allow_state_sharing = False
    peer.report(step=1, loss=1.0, samples=5)
    wait_until(lambda: any(line.startswith("Could not download the model") for line in log))
    peer.report(step=1, loss=1.0, samples=5)
    wait_until(lambda: coordinator.status().samples_total == 10)
    assert list((coordinator.state_dir / "checkpoints").iterdir()) == []


def train_alone(peer, model, steps):
    """Returns the optimizer once it has taken so many more steps, or has been stopped."""
    optimizer = peer.optimizer(model, lambda params: torch.optim.SGD(params, 0.01), batch_size_per_step=32)
    goal = optimizer.local_epoch + steps
    while optimizer.local_epoch < goal and not peer.should_stop():
        model(torch.ones(4)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        peer.report(step=optimizer.local_epoch, loss=1.0, samples=32)
    return optimizer


def await_nobody(coordinator, step):
    wait_until(lambda: (coordinator.status().active_peers, coordinator.status().model_step) == (0, step))


@pytest.mark.parametrize("client_mode", [False, True])
def test_the_model_lasts_a_night_without_peers(coordinate, join, client_mode):
    options = {"task": TASK, "checkpoint_every": 1000, "max_steps": 8}
    evening, morning = torch.nn.Linear(4, 1), torch.nn.Linear(4, 1)
    with coordinate(**options) as coordinator:
        with join(coordinator, client_mode=client_mode) as peer:
            train_alone(peer, evening, 5)
        await_nobody(coordinator, 5)
    folder = coordinator.state_dir / "checkpoints"
    assert torch.equal(load_file(folder / "latest/model.safetensors")["weight"], evening.weight)

    coordinator = coordinate(**options)
    with join(coordinator, client_mode=client_mode) as peer:
        assert train_alone(peer, morning, 99).local_epoch == 8
    assert coordinator.wait(60)
    assert torch.allclose(morning.weight, evening.weight - 0.03)
    assert torch.equal(load_file(folder / "final/model.safetensors")["weight"], morning.weight)


def test_where_no_copy_exists_nobody_starts_over_unasked(coordinate, join, log, monkeypatch):
    monkeypatch.setattr(AllReduceSync, "hand_over", lambda *_: None)  # as when the last peer is killed
    coordinator = coordinate(task=TASK)
    with join(coordinator) as peer:
        train_alone(peer, torch.nn.Linear(4, 1), 5)
    await_nobody(coordinator, 5)
    with join(coordinator, name="early") as peer:
        assert train_alone(peer, torch.nn.Linear(4, 1), 1).local_epoch == 0
        assert not peer.should_save
    assert peer.exit_code == 3 and "the run is at step 5, but nobody can send its weights" in peer.reason
    assert "when a peer that has them is back" in peer.reason
    wait_until(lambda: any("early found nobody with the weights of step 5, and did not train" in each for each in log))
    await_nobody(coordinator, 5)

    with join(coordinator, name="bold", start_over=True) as peer:
        assert train_alone(peer, torch.nn.Linear(4, 1), 1).local_epoch == 1
    wait_until(
        lambda: any("bold found nobody with the weights of step 5, and trains from step 0" in each for each in log)
    )


def test_nobody_starts_over_because_the_coordinator_is_down(coordinate, join, start_node, log):
    seeds = start_node().addresses()
    options = {"task": TASK, "checkpoint_every": 1000, "initial_peers": seeds, "public": True}
    with coordinate(**options) as coordinator:
        with join(seeds, client_mode=True) as peer:
            train_alone(peer, torch.nn.Linear(4, 1), 5)
        await_nobody(coordinator, 5)
    model = torch.nn.Linear(4, 1)
    optimizer = join(seeds, client_mode=True).optimizer(model, batch_size_per_step=32)
    model(torch.ones(4)).sum().backward()
    wait_until(
        lambda: optimizer.step() or any("This peer trains once it can get those weights" in each for each in log)
    )
    assert optimizer.local_epoch == 0
    coordinate(**options)
    wait_until(lambda: optimizer.step() or optimizer.local_epoch >= 5)


@pytest.mark.slow
def test_a_new_run_takes_nothing_from_an_old_volunteer_with_its_id(coordinate, averaging, start_node, tmp_path, log):
    seeds = start_node().addresses()
    with coordinate(task=TASK, initial_peers=seeds, state_dir=tmp_path / "old") as old:
        veteran = averaging(old)
        wait_until(lambda: (old.status().step or 0) > 8)
    new = coordinate(task=TASK, initial_peers=seeds, max_steps=4)
    newcomer = averaging(new)
    assert newcomer.wait() == 0 and new.wait(60)
    assert newcomer.result["step"] == new.status().step == 4 and newcomer.out.count("group of 1") == 4
    assert lines_with(log, "ours now average apart") and "shared step" not in veteran.out


@pytest.mark.parametrize("client_mode", [False, True])
def test_the_last_peers_model_is_kept_unasked_and_the_next_goes_on_from_it(coordinate, join, client_mode):
    coordinator, first, second = coordinate(task=TASK), torch.nn.Linear(4, 1), torch.nn.Linear(4, 1)
    with join(coordinator, client_mode=client_mode) as peer:
        train_alone(peer, first, 5)
    await_nobody(coordinator, 5)
    assert join(coordinator).optimizer(second).local_epoch == 5 and torch.equal(first.weight, second.weight)


def test_a_copy_is_taken_now_and_then_unasked_in_case_the_last_peer_is_killed(coordinate, join, monkeypatch):
    monkeypatch.setattr("swarmpulse.swarm.allreduce.coordinator.keeper._UNASKED_PERIOD", 0)
    coordinator = coordinate(task=TASK)
    train_alone(join(coordinator), torch.nn.Linear(4, 1), 3)
    wait_until(lambda: list(coordinator.state_dir.glob("checkpoints/step-3-*")))
