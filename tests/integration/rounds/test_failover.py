"""Sparse runs whose coordinators die, come back, or close steps apart."""

from support import wait_until
from support.sparse import kept, same_bits
from swarmpulse.swarm.rounds.peer.sync import NO_COORDINATOR


def test_a_killed_coordinator_loses_no_step_and_peers_rest_meanwhile(owner_process, machine, trainee, log):
    owner = owner_process()
    peer = trainee([owner.address])
    wait_until(lambda: peer.step >= 35)
    owner.popen.kill()
    owner.wait()
    wait_until(lambda: f"Paused: {NO_COORDINATOR}." in log)
    reached = peer.step

    again = machine.swarmpulse("coordinator", "--state_dir", "run", "--max_steps", reached + 5, "--dashboard", "off")
    assert peer.wait() == f"reached step {reached + 5}"
    assert again.wait() == 0
    assert same_bits(peer.model, kept(machine.folder / "run"))
    assert not any("snapshot" in line for line in log)  # so the new steps followed the peer's last one
