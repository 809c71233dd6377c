"""More than one coordinator, and coordinators that are killed."""

import random
import signal
import time

import psutil
import pytest

from support import wait_until


def test_decisions_taken_apart_merge_and_peers_do_not_flip(coordinate, stand_by, train, machine, log):
    owner = coordinate()
    standby, loop = stand_by(*owner.addresses), train(owner)
    owner.add_standby(standby.id)
    wait_until(lambda: loop.peer.spec.standbys and standby._context.spec.standbys and owner.status().step)

    # The owner is cut off, and takes a decision that nobody hears. The standby takes two.
    network = psutil.Process(owner._context.node.dht.pid)
    frozen = [network, *network.children()]
    for process in frozen:
        process.send_signal(signal.SIGSTOP)
    try:
        owner.pause("unheard")
        standby.pause("heard")
        wait_until(lambda: loop.peer._link.participant.state == "paused")
        standby.resume()
        wait_until(lambda: "Resumed." in log)
    finally:
        for process in frozen:
            process.send_signal(signal.SIGCONT)
    wait_until(lambda: len(owner._context.database.decisions()) == len(standby._context.database.decisions()) == 3)
    wait_until(lambda: owner.status().state == standby.status().state == "running")
    owner.stop()
    loop.wait()
    assert owner.wait(60) and standby.wait(60)
    assert [line for line in log if line.startswith(("Paused", "Resumed."))] == [
        "Paused: the run is paused.",
        "Resumed.",
    ]
    assert owner.status().samples_total == standby.status().samples_total == loop.samples


@pytest.mark.slow
def test_kill_9_at_any_moment_loses_no_credit_and_a_second_coordinator_is_refused(machine, train):
    rng, coordinator = random.Random(0), machine.coordinator("--refresh_period", "0.05")
    loop = train([coordinator.address])
    second = machine.swarmpulse("coordinator", "--state_dir", "run")
    assert second.wait() == 2 and "Another swarmpulse is using" in second.err
    for _ in range(2):
        known = machine.store().samples_total
        seen = wait_until(lambda known=known: (total := machine.store().samples_total) > known and total)
        time.sleep(rng.uniform(0, 0.05))  # anywhere in a turn
        coordinator.popen.kill()
        coordinator.wait()
        assert machine.store().samples_total >= seen
        coordinator = machine.swarmpulse("coordinator", "--state_dir", "run")
    coordinator.join_arguments()
    machine.run("stop", "--state_dir", "run")
    loop.wait()
    wait_until(lambda: machine.store().samples_total == loop.samples)
