"""Credit, leaving, and coming back."""

import signal
import time

import psutil
import pytest

from support import LOOPBACK, make_report, status_of, wait_until
from swarmpulse.swarm.protocol.addresses import port_of
from swarmpulse.swarm.protocol.identity import Identity
from swarmpulse.swarm.protocol.standings import ModelFacts, Standings, open_standing
from swarmpulse.swarm.runtime.clock import SwarmClock

TASK = {"target_batch_size": 64, "timing": {"matchmaking_time": 1, "averaging_timeout": 5}}


def row(coordinator, name):
    return next((peer for peer in coordinator.status().peers if peer.name == name), None)


def test_a_standing_is_signed_for_one_peer_and_does_not_grow_with_the_swarm():
    owner = Identity()
    run, sizes = ("run", owner.id), []
    for count in 2, 2000:
        status = status_of(*[make_report()] * count)
        first, second = status.peers[0].id, status.peers[1].id
        raw = Standings(owner, status, ModelFacts()).sign_for(first, 0)
        assert open_standing(raw, *run, first, 0).contributors == count
        assert open_standing(raw, *run, second, 0) is None
        assert open_standing(Standings(Identity(), status, ModelFacts()).sign_for(first, 0), *run, first, 0) is None
        sizes.append(len(raw))
    assert sizes[1] - sizes[0] < 16


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_the_command_leaves_no_process_port_or_socket(coordinate, machine, number, code):
    coordinator = coordinate()
    peer = machine.swarmpulse(
        "peer", "--initial_peers", *coordinator.addresses, "--host_maddrs", LOOPBACK, "--train_on_battery"
    )
    peer.wait_for("rank 1 of 1")
    wait_until(lambda: coordinator.status().samples_total)
    peer.popen.send_signal(number)
    assert peer.wait() == code
    wait_until(lambda: not machine.survivors())
    assert machine.litter() == []
    wait_until(
        lambda: (
            port_of(peer.address)
            not in {each.laddr.port for each in psutil.net_connections() if each.status == "LISTEN"}
        )
    )
    assert ("Saved step" in peer.err and "Receipt" in peer.err) == (number == signal.SIGINT)


STUCK = """
import sys, time, swarmpulse.peers.training.trainer as trainer
from swarmpulse.peers.cli.main import main
setattr(trainer.Trainer, sys.argv[1], lambda *_: print("stuck", flush=True) or time.sleep(600))
sys.exit(main(sys.argv[2:]))
"""


@pytest.mark.parametrize(("stuck_in", "presses"), [("__init__", 1), ("_train_one_batch", 2)])
def test_ctrl_c_ends_a_download_and_a_second_one_ends_a_hung_step(coordinate, machine, stuck_in, presses):
    flags = ["--initial_peers", *coordinate().addresses, "--host_maddrs", LOOPBACK, "--train_on_battery"]
    peer = machine.python("-c", STUCK, stuck_in, "peer", *flags)
    peer.wait_for("stuck")
    peer.popen.send_signal(signal.SIGINT)
    if presses == 2:  # two signals that arrive together count as one
        wait_until(lambda: peer.popen.send_signal(signal.SIGINT) or peer.popen.poll() is not None)
    assert peer.wait() == 130
    wait_until(lambda: not machine.survivors())


@pytest.mark.parametrize("victim", ["process", "daemon"])
def test_both_roles_come_back_when_their_network_dies(coordinate, join, victim):
    coordinator = coordinate()
    peer = join(coordinator)
    for node in peer._link.participant.member.node, coordinator._context.node:
        peer.report(step=1, samples=10)
        process = psutil.Process(node.dht.pid)
        (process if victim == "process" else process.children()[0]).kill()
        wait_until(lambda node=node, process=process: node.dht.pid != process.pid and node.alive)
        assert not peer.should_stop()
    peer.report(step=2, samples=10)
    wait_until(lambda: coordinator.status().samples_total == 30)
    assert [each.id for each in coordinator.status().peers] == [peer.id]
    coordinator.stop()
    wait_until(peer.should_stop)


@pytest.mark.slow
def test_an_averaging_peer_averages_again_after_its_daemon_died(coordinate, averaging, machine):
    coordinator = coordinate(task=TASK)
    unlucky, other = averaging(coordinator, name="unlucky"), averaging(coordinator)
    unlucky.wait_for("group of 2")
    (daemon,) = [each for each in psutil.Process(unlucky.popen.pid).children(recursive=True) if each.name() == "p2pd"]
    daemon.kill()
    unlucky.wait_for("Starting it again under the same identity")
    rounds = unlucky.out.count("group of 2")
    wait_until(lambda: unlucky.out.count("group of 2") >= rounds + 3)
    coordinator.stop()
    assert (unlucky.wait(), other.wait()) == (0, 0)
    assert unlucky.result == other.result
    assert (len(coordinator.status().peers), machine.survivors(), machine.litter()) == (2, [], [])


@pytest.mark.slow
def test_a_resting_peer_stalls_nobody_and_catches_up(coordinate, averaging, machine):
    coordinator = coordinate(task=TASK | {"timing": {"matchmaking_time": 1, "averaging_timeout": 3600}})
    laptop, other = averaging(coordinator, name="laptop", fault="battery"), averaging(coordinator, name="other")
    laptop.wait_for("group of 2")
    (machine.folder / "unplugged").touch()
    step = wait_until(lambda: row(coordinator, "laptop").state == "paused" and row(coordinator, "laptop")).step
    wait_until(lambda: row(coordinator, "other").step >= step + 5)  # one wait for the laptop would last an hour
    (machine.folder / "unplugged").unlink()
    wait_until(lambda: row(coordinator, "laptop").step >= step + 5)
    coordinator.stop(now=True)
    assert (laptop.wait(), other.wait()) == (0, 0)
    assert laptop.result == other.result


@pytest.mark.slow
def test_a_peer_that_is_too_slow_is_told(coordinate, averaging):
    coordinator = coordinate(
        task={"target_batch_size": 8, "timing": {"matchmaking_time": 0.2, "averaging_timeout": 0.5}}
    )
    averaging(coordinator)
    wait_until(lambda: coordinator.status().step)
    averaging(coordinator, fault="slow").wait_for("too slow to contribute")


@pytest.mark.slow
def test_a_laptop_that_slept_is_lost_and_then_counted_again(coordinate, machine):
    coordinator = coordinate()
    peer = machine.loop(coordinator.addresses, name="laptop")
    wait_until(lambda: coordinator.status().samples_total)
    family = [process := psutil.Process(peer.popen.pid), *process.children(recursive=True)]
    for each in family:
        each.suspend()
    wait_until(lambda: row(coordinator, "laptop").state == "lost")
    coordinator.close()
    coordinator = coordinate()  # every connection is gone, as after a long sleep
    for each in family:
        each.resume()
    wait_until(lambda: row(coordinator, "laptop").state == "training")
    coordinator.stop()
    assert (peer.wait(), coordinator.wait(60)) == (0, True)
    assert coordinator.status().samples_total == peer.result["samples"]


JUMPING = """
import sys, time, swarmpulse
real = time.time
with swarmpulse.join(sys.argv[1], host_maddrs=sys.argv[2]) as peer:
    time.time = lambda: real() + float(sys.argv[3])
    peer.report(step=1, samples=7)
    while not peer.should_stop():
        time.sleep(0.02)
sys.exit(peer.exit_code)
"""


@pytest.mark.parametrize("jump", [-86400, 86400])
def test_a_clock_jump_loses_no_credit_and_does_not_trip_the_deadline(coordinate, machine, jump):
    coordinator = coordinate(time_limit="1h")
    peer = machine.python("-c", JUMPING, coordinator.addresses[0], LOOPBACK, jump)
    peer.wait_for(f"clock is {jump:+} s from the swarm's")
    wait_until(lambda: coordinator.status().samples_total == 7)
    coordinator.stop()
    assert (peer.wait(), coordinator.wait(60)) == (0, True)
    assert [each.state for each in coordinator.status().peers] == ["left"]


def test_a_clock_that_stood_still_during_sleep_follows_the_swarm():
    clock = SwarmClock()
    clock.align(time.time() + 3600, asked_at=clock.now())
    assert clock.local_error() == pytest.approx(-3600, abs=5)


@pytest.mark.slow
def test_peers_that_are_stopped_while_the_run_is_paused_end_with_equal_weights(coordinate, averaging):
    coordinator = coordinate(task=TASK)
    peers = [averaging(coordinator, fault="drift"), averaging(coordinator)]
    for peer in peers:
        peer.wait_for("group of 2")
    coordinator.pause("test")
    wait_until(lambda: [each.state for each in coordinator.status().peers] == ["paused"] * 2)
    coordinator.stop()
    assert [peer.wait() for peer in peers] == [0, 0]
    assert peers[0].result == peers[1].result
