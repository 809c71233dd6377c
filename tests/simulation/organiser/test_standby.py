"""More than one coordinator, and coordinators that are killed."""

import pytest

import swarmpulse
from support import wait_until


def test_a_standby_carries_on_after_the_owner_is_killed(machine, stand_by, join, train, log):
    owner = machine.coordinator("--max_samples", 2 * 10**6, "--time_limit", "1h", "--max_speed_ratio", 1e9)
    with join([owner.address]) as departed:
        departed.report(step=1, loss=2.0, samples=777)
    loops = [train([owner.address]), train([owner.address], client_mode=True)]
    standby = stand_by(owner.address)
    with pytest.raises(swarmpulse.ConfigError, match="do not obey this standby yet"):
        standby.stop()
    machine.run("standby", standby.id, "--state_dir", "run")
    wait_until(lambda: any(line.startswith("Standing by") for line in log))
    with pytest.raises(swarmpulse.ConfigError, match="Only the run's owner can extend"):
        standby.extend(more_time=5)

    machine.run("pause", "--state_dir", "run")
    work = 777 + sum(loop.samples for loop in loops)
    wait_until(lambda: machine.store().samples_total == standby.status().samples_total == work)
    owner.popen.kill()
    owner.wait()
    assert (standby.status().deadline, standby.status().state) == (machine.store().deadline, "paused")
    standby.resume()
    for loop in loops:
        loop.peer.report(step=1, samples=10**6)
    assert [loop.wait() for loop in loops] == ["reached 2,000,000 samples"] * 2
    assert standby.wait(60)
    work = 777 + 2 * 10**6 + sum(loop.samples for loop in loops)
    assert standby.status().samples_total == work

    again = machine.swarmpulse("coordinator", "--state_dir", "run")
    assert again.wait() == 0
    assert (machine.store().state, machine.store().samples_total) == ("stopped", work)
    assert f"Coordinator {standby.id} decided to stop" in again.err


def test_a_standby_learns_of_peers_whose_reports_have_left_the_dht(coordinate, stand_by, join):
    owner = coordinate()
    with join(owner, client_mode=True) as departed:
        departed.report(step=1, loss=2.0, samples=777)
    wait_until(lambda: [peer.state for peer in owner.status().peers] == ["left"])
    owner.close()  # it was the only replica
    owner = coordinate()
    standby = stand_by(*owner.addresses)
    owner.add_standby(standby.id)
    wait_until(lambda: standby.status().samples_total == 777)
