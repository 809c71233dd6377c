"""The commands, as processes, around peers that only count."""

import signal

import pytest

from support import LOOPBACK, wait_until
from swarmpulse.swarm.protocol.identity import Identity

STATUS_KEYS = {
    *("run_id", "state", "reason", "step", "loss", "samples_per_second", "tokens_per_second", "samples_total"),
    *("tokens_total", "progress", "eta_seconds", "active_peers", "complete", "updated_at", "peers"),
}
PEER_KEYS = {"id", "name", "state", "step", "loss", "samples_per_second", "samples_total", "flags"}


def training(machine, count):
    wait_until(lambda: sum(bool(peer.samples_per_second) for peer in machine.store().peers) == count)


@pytest.mark.smoke
def test_a_run_from_start_to_stop_leaves_nothing_behind(machine):
    coordinator = machine.coordinator("--max_samples", "1e9")
    assert "Only this machine can use the join line" in wait_until(lambda: coordinator.address and coordinator.err)
    first = machine.loop(coordinator.address, name="[red]first\x1b[2J")
    second = machine.loop(first.address, name="second", client_mode=True)
    training(machine, 2)
    watcher = machine.swarmpulse("status", "--state_dir", "run", "--watch", "--json")
    for status in machine.status("--state_dir", "run"), machine.status("--initial_peers", *second.join_arguments()[2:]):
        assert status.keys() >= STATUS_KEYS and all(peer.keys() >= PEER_KEYS for peer in status["peers"])
        assert (status["state"], status["active_peers"], status["complete"]) == ("running", 2, True)
        assert status["coordinator_alive"] and status["eta_seconds"] > 0 and 0 < status["progress"] < 1
    table = machine.run("status", "--state_dir", "run")
    assert "[red]first" in table and "\x1b" not in table

    assert "2 of 2 peers acknowledged" in machine.run("stop", "--state_dir", "run", "--reason", "lunch")
    assert [each.wait() for each in (first, second, coordinator, watcher)] == [0] * 4
    assert first.result["reason"] == second.result["reason"] == watcher.result["reason"] == "lunch"
    status = machine.status("--state_dir", "run")
    assert status["samples_total"] == first.result["samples"] + second.result["samples"]
    assert (status["state"], status["active_peers"]) == ("stopped", 0)
    assert "stopped (lunch)" in coordinator.out
    assert (machine.survivors(), machine.litter()) == ([], [])


@pytest.mark.slow
def test_peers_end_at_the_deadline_although_the_coordinator_was_killed(machine):
    seed = machine.swarmpulse("bootstrap", "--host_maddrs", LOOPBACK)
    pinned = {"run_id": "run", "coordinator": Identity.load_or_create(machine.folder / "run/identity.key").id}
    peers = [machine.loop(seed.address, **pinned), machine.loop(seed.address, client_mode=True, **pinned)]
    for peer in peers:  # they come first, so that their start-up cannot use up the time limit
        peer.join_arguments()
    coordinator = machine.coordinator("--initial_peers", seed.address, "--time_limit", "10s")
    coordinator.join_arguments()
    wait_until(lambda: [each.latest.report.instance is not None for each in machine.ledger()] == [True, True])
    coordinator.popen.kill()
    coordinator.wait()
    counted = machine.store().samples_total
    assert [peer.wait() for peer in peers] == [124, 124]
    trained = sum(peer.result["samples"] for peer in peers)
    assert trained > counted
    status = machine.status("--initial_peers", seed.address)
    assert (status["state"], status["samples_total"]) == ("timed_out", trained)

    late = machine.swarmpulse("peer", "--initial_peers", seed.address, "--host_maddrs", LOOPBACK)
    assert late.wait() == 0
    assert "already ended" in late.err and "Training" not in late.err
    seed.popen.terminate()
    assert seed.wait() == 143
    assert (machine.survivors(), machine.litter()) == ([], [])


@pytest.mark.slow
def test_stop_works_while_the_coordinator_is_down_and_its_restart_resumes(machine):
    coordinator = machine.coordinator("--time_limit", "1h")
    peers = [machine.loop(coordinator.address), machine.loop(coordinator.address, client_mode=True)]
    training(machine, 2)
    before = machine.store()
    coordinator.popen.kill()
    coordinator.wait()

    again = machine.swarmpulse("coordinator", "--state_dir", "run")
    assert again.address == coordinator.address
    restarted = {peer.id: peer.samples_total for peer in machine.store().peers}
    # Both must be back, the client too, which has to redial: `stop` does not wait for a peer that was already lost.
    wait_until(lambda: all(peer.samples_total > restarted[peer.id] + 1000 for peer in machine.store().peers))
    wait_until(lambda: machine.store().active_peers == 2)
    assert machine.store().samples_total > before.samples_total + 2000
    assert machine.store().deadline == before.deadline
    again.popen.send_signal(signal.SIGINT)
    assert again.wait() == 130
    assert "no coordinator is up" in machine.run("status", "--state_dir", "run")

    assert "2 of 2 peers acknowledged" in machine.run("stop", "--state_dir", "run", "--reason", "offline")
    assert [(peer.wait(), peer.result["reason"]) for peer in peers] == [(0, "offline")] * 2
    assert machine.store().samples_total == sum(peer.result["samples"] for peer in peers)
    assert machine.swarmpulse("coordinator", "--state_dir", "run").wait() == 0
    assert (machine.store().state, machine.store().reason) == ("stopped", "offline")


@pytest.mark.slow
def test_a_coordinator_can_keep_serving_an_ended_run(machine):
    coordinator = machine.coordinator("--max_steps", "5", "--keep_serving")
    assert machine.loop(coordinator.address).wait() == 0
    late = machine.loop(coordinator.address)
    assert (late.wait(), late.result["samples"], coordinator.popen.poll()) == (0, 0, None)
