"""`join` and `coordinate` on real nodes, without averaging."""

import threading

import pytest
import torch

import swarmpulse
from support import wait_until
from support.reporting import by_name, train
from swarmpulse.swarm.protocol.identity import Identity


def test_totals_last_through_restarts_of_both_sides(coordinate, join, tmp_path):
    coordinator = coordinate(time_limit="1h")
    with join(coordinator, state_dir=tmp_path / "peer") as before:
        before.report(step=1, loss=1.0, samples=1000)
    wait_until(lambda: [peer.state for peer in coordinator.status().peers] == ["left"])
    coordinator.close()
    again = coordinate()
    assert (again.addresses, again.status().deadline) == (coordinator.addresses, coordinator.status().deadline)
    after = join(again, state_dir=tmp_path / "peer")
    after.report(step=2, loss=1.0, samples=500)
    wait_until(lambda: again.status().samples_total == 1500)
    assert [peer.id for peer in again.status().peers] == [before.id]


def test_work_done_while_the_coordinator_was_down_is_credited(coordinate, join):
    coordinator = coordinate()
    staying, passing = join(coordinator), join(coordinator, client_mode=True)
    wait_until(
        lambda: (
            passing._link.participant.member.node.neighbours()
            and len(passing._link.participant.member.node.neighbours()) == 2
        )
    )
    coordinator.close()
    passing.report(step=1, loss=1.0, samples=77)
    passing.close()
    assert not staying.should_stop()
    again = coordinate()
    wait_until(lambda: again.status().samples_total == 77)


@pytest.mark.parametrize(
    ("target", "reason"),
    [
        ({"max_steps": 20}, "reached step 20"),
        ({"max_samples": 500}, "reached 500 samples"),
        ({"max_tokens": 5000}, "reached 5,000 tokens"),
        ({"target_loss": 2.5}, "the smoothed loss, 2, reached the target of 2.5"),
    ],
)
def test_a_target_stops_every_peer(coordinate, join, log, target, reason):
    coordinator = coordinate(**target)
    peers = [join(coordinator), join(coordinator, client_mode=True)]
    wait_until(lambda: coordinator.status().active_peers == 2)
    train(*peers, tokens=100)
    assert coordinator.wait(60)
    assert [(peer.reason, peer.exit_code, peer.should_save) for peer in peers] == [(reason, 0, True)] * 2
    status = coordinator.status()
    assert (status.state, status.progress, status.active_peers, coordinator.exit_code) == ("stopped", 1.0, 0, 0)
    assert "2 of 2 peers acknowledged the stop." in log


def test_the_time_limit_ends_the_run_with_124(coordinate, join, start_node, tmp_path):
    seeds, owner = start_node().addresses(), Identity.load_or_create(tmp_path / "owner.key")
    peer = join(seeds, run_id="run", coordinator=owner.id)  # first, so that its start-up cannot use up the limit
    limit = {"time_limit": "1h", "pre_terminate_time": "3595s"}
    coordinator = coordinate(initial_peers=seeds, identity_path=tmp_path / "owner.key", **limit)
    train(peer)
    assert coordinator.wait(60)
    assert (peer.exit_code, coordinator.status().state, coordinator.exit_code) == (124, "timed_out", 0)


def test_a_stall_ends_the_run_and_the_silent_are_named(coordinate, join, log):
    coordinator = coordinate(stall_timeout=1, ack_timeout=1)
    peer = join(coordinator, name="stuck")
    peer.report(step=1, loss=1.0, samples=1)
    assert coordinator.wait(60)
    assert f"0 of 1 peers acknowledged the stop; no answer from stuck ({peer.id})." in log
    wait_until(peer.should_stop)
    assert (peer.exit_code, coordinator.exit_code, coordinator.status().eta_seconds) == (5, 5, None)


def test_a_paused_peer_waits_in_should_stop_and_still_obeys_a_stop(coordinate, join, machine):
    coordinator = coordinate()
    peer = join(coordinator, name="peer")
    loop = threading.Thread(target=train, args=[peer])
    loop.start()
    wait_until(lambda: coordinator.status().step)
    assert "1 of 1 peers acknowledged the pause" in machine.run("pause", "--state_dir", coordinator.state_dir)
    paused = wait_until(lambda: by_name(coordinator)["peer"].state == "paused" and coordinator.status())
    assert (paused.state, paused.eta_seconds) == ("paused", None)
    machine.run("resume", "--state_dir", coordinator.state_dir)
    wait_until(lambda: coordinator.status().step > paused.step + 5)
    machine.run("pause", "--state_dir", coordinator.state_dir)
    coordinator.stop("enough")
    loop.join()
    assert peer.reason == "enough"


def test_joining_an_ended_run_trains_nothing(coordinate, join):
    coordinator = coordinate()
    coordinator.stop("done")
    assert coordinator.wait(60)
    coordinator.close()
    again = coordinate()
    peer = join(again)
    assert (peer.should_stop(), peer.should_save, peer.exit_code, peer.join_line) == (True, False, 0, None)
    assert (again.status().state, again.status().peers) == ("stopped", [])


def test_a_loss_that_is_not_finite_ends_only_that_peer(coordinate, join):
    coordinator = coordinate()
    healthy, sick = join(coordinator), join(coordinator, name="sick")
    sick.report(step=3, loss=torch.tensor(float("nan")), samples=1)
    assert (sick.should_stop(), sick.should_save, sick.exit_code) == (True, False, 4)
    wait_until(lambda: "sick" in by_name(coordinator) and by_name(coordinator)["sick"].ending == "diverged")
    assert not healthy.should_stop()


def test_two_runs_on_offer_are_listed(coordinate, join):
    one, two = coordinate("one"), coordinate("two")
    with pytest.raises(swarmpulse.JoinError, match=r"--run_id one .*--run_id two"):
        join(one.addresses + two.addresses)
    assert join(one.addresses + two.addresses, run_id="two").run_id == "two"


def test_a_peer_counts_every_batch_and_notices_a_bad_one_at_once(coordinate, join):
    coordinator = coordinate()
    peer = join(coordinator)
    for step in range(1, 101):
        peer.report(step=step, loss=1.0, samples=2, tokens=3)
        assert not peer.should_stop()
    wait_until(lambda: coordinator.status().tokens_total == 300)
    state = peer.train_state
    peer.report(step=101, loss=1.0, samples=2)
    assert (state.step, state.samples_total, peer.should_stop()) == (101, 202, False)
    with pytest.raises(ValueError, match="samples must be a whole number"):
        peer.report(step=102, loss=1.0, samples=-1)
    peer.report(step=102, loss=float("inf"), samples=2)
    assert (peer.should_stop(), peer.exit_code) == (True, 4)
