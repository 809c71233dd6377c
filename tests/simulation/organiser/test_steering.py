"""Orders, from the API and from the command line, to real peers."""

import time

import pytest

import swarmpulse
from support import wait_until
from support.tasks import chat_task
from swarmpulse.schemas.decision import Decisions
from swarmpulse.swarm.protocol.records import Kind, encode, sign


def states(coordinator):
    return sorted(peer.state for peer in coordinator.status().peers)


def test_each_command_says_how_many_obeyed_and_is_kept_on_record(coordinate, train, machine):
    coordinator = coordinate(max_steps=10**6)
    loops = [train(coordinator), train(coordinator, client_mode=True)]
    wait_until(lambda: states(coordinator) == ["training"] * 2)

    def order(*words):
        return machine.run(*words, "--state_dir", coordinator.state_dir)

    assert "2 of 2 peers saved a checkpoint" in order("checkpoint")
    assert [loop.checkpoints for loop in loops] == [1, 1]
    assert "(lunch). 2 of 2 peers acknowledged the pause" in order("pause", "--reason", "lunch")
    assert states(coordinator) == ["paused"] * 2
    assert "2 of 2 peers acknowledged the extension" in order("extend", "--max_steps", "2e6")
    assert [loop.peer.spec.max_steps for loop in loops] == [2 * 10**6] * 2 and coordinator.status().state == "paused"
    last = max(loop.step for loop in loops) + 20
    assert "2 of 2 peers acknowledged the planned stop" in order("stop", "--at_step", last)
    order("resume")
    assert [(loop.wait(), loop.step) for loop in loops] == [("stopped by the organiser", last)] * 2
    assert coordinator.wait(60)
    kept = coordinator._context.database.decisions()
    assert [each.action for each in kept] == ["checkpoint", "pause", "extend", "stop_at", "resume", "stop"]
    assert {each.signer for each in kept} == {coordinator.id}


def test_a_latecomer_obeys_the_newest_decision_and_replays_change_nothing(coordinate, train, start_node):
    coordinator = coordinate()
    early, replayer = train(coordinator), start_node(coordinator.addresses, client_mode=True)
    coordinator.pause()
    wait_until(lambda: states(coordinator) == ["paused"])
    late = train(coordinator)
    wait_until(lambda: states(coordinator) == ["paused"] * 2)
    assert late.step == 0
    old = replayer.fetch_control(early.peer._link.participant.member.subscriber._keys(), [coordinator.id])
    coordinator.resume()
    wait_until(lambda: states(coordinator) == ["training"] * 2)
    assert [replayer.publish(record) for record in old if record.kind == Kind.DECISION] == [0]

    # Even signed anew, with an expiry that replicas prefer, an old pause ranks below the resume.
    pause = Decisions(in_force=coordinator._context.database.decisions()[:1])
    fresh = sign(coordinator._context.identity, Kind.DECISION, "run", encode(pause), time.time() + 29.9 * 86400)
    assert replayer.publish(fresh) == 3
    subscriber = late.peer._link.participant.member.subscriber
    wait_until(lambda: subscriber._records[fresh.key] == fresh)
    assert not subscriber.orders.paused


def test_extend_reopens_an_ended_run_and_old_flags_do_not_undo_it(coordinate, train, machine):
    coordinator = coordinate(max_steps=10)
    first = train(coordinator)
    assert first.wait() == "reached step 10"
    assert coordinator.wait(60)
    with pytest.raises(swarmpulse.ConfigError, match="`swarmpulse extend` reopens it"):
        coordinator.pause()
    coordinator.close()

    assert "reopened" in machine.run("extend", "--state_dir", coordinator.state_dir, "--max_steps", 200)
    again = coordinate(max_steps=10)
    second = train(again)
    assert second.wait() == "reached step 200"
    assert again.wait(60)
    assert again.status().samples_total == first.samples + second.samples


def test_pause_works_while_the_coordinator_is_down(coordinate, train, machine):
    coordinator = coordinate()
    loop = train(coordinator)
    wait_until(lambda: coordinator.status().step)
    coordinator.close()
    assert "1 of 1 peers acknowledged the pause" in machine.run("pause", "--state_dir", coordinator.state_dir)
    assert loop.peer._link.participant.state == "paused"
    again, step = coordinate(), loop.step
    assert again.status().state == "paused"
    again.resume()
    wait_until(lambda: loop.step > step)


def test_a_ban_takes_a_peer_out_at_once_and_can_be_undone(coordinate, join, machine, log):
    coordinator = coordinate()
    for name, samples in ("ada", 10), ("mallory", 500), ("twin", 1), ("twin", 2):
        join(coordinator, name=name, client_mode=True).report(step=1, loss=1.0, samples=samples)
    wait_until(lambda: coordinator.status().samples_total == 513)
    assert "banned mallory" in machine.run("ban", "mallory", "--state_dir", coordinator.state_dir)
    assert (machine.store().samples_total, machine.store().active_peers, machine.store().banned) == (13, 3, 1)
    wait_until(lambda: any("has banned this peer" in line for line in log))
    for wanted, hint in ("twin", "2 peers are called twin. Give an ID"), ("adda", "Did you mean ada"):
        with pytest.raises(swarmpulse.ConfigError, match=hint):
            coordinator.ban(wanted)
    coordinator.ban("mallory", undo=True)
    wait_until(lambda: coordinator.status().samples_total == 513)


def test_when_most_peers_diverge_the_run_stops(coordinate, join):
    coordinator = coordinate()
    healthy, *sick = (join(coordinator, client_mode=True) for _ in range(3))
    for peer in sick:
        peer.report(step=1, loss=float("nan"), samples=1)
        assert peer.should_stop()
    wait_until(healthy.should_stop)
    for peer in healthy, *sick:
        peer.close()
    assert coordinator.wait(60)
    assert (healthy.exit_code, healthy.reason, coordinator.exit_code) == (4, "2 of 3 peers diverged", 4)


def test_a_volunteer_who_rests_for_a_reason_of_its_own_still_saves_when_asked(coordinate, volunteer, machine, tmp_path):
    coordinator = coordinate(task=chat_task(tmp_path))
    resting = volunteer(coordinator, state_dir=tmp_path / "peer")
    machine.run("pause", "--mine", "--state_dir", tmp_path / "peer")
    wait_until(lambda: [each.state for each in coordinator.status().peers] == ["paused"])
    assert "1 of 1 peers saved a checkpoint" in machine.run("checkpoint", "--state_dir", "run")
    assert resting.trainer._checkpoints.latest.exists()
