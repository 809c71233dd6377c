"""Sparse runs whose coordinators die, come back, or close steps apart."""

from support import wait_until
from support.sparse import Net, kept, same_bits
from swarmpulse.swarm.protocol.blobs import BlobStore
from swarmpulse.swarm.rounds.peer.sync import NO_COORDINATOR
from swarmpulse.swarm.sync.kept_models import KeptModels

STANDING_BY = "Standing by. The owner is up and takes the decisions."


def test_without_a_coordinator_a_peer_still_keeps_the_deadline(sparse_run, trainee):
    coordinator = sparse_run(time_limit="1h")
    peer = trainee(coordinator)
    wait_until(lambda: peer.step)
    coordinator.close()
    wait_until(lambda: peer.peer.controller.reason_to_hold() == NO_COORDINATOR)
    peer.peer._link.participant.member.clock._origin += 3600
    assert (peer.wait(), peer.peer.exit_code) == ("the time limit was reached", 124)


def test_the_stop_command_ends_a_run_whose_coordinator_is_down(sparse_run, trainee, machine):
    coordinator = sparse_run()
    peer = trainee(coordinator)
    wait_until(lambda: peer.step >= 3)
    coordinator.close()
    command = machine.swarmpulse("stop", "--state_dir", coordinator.state_dir)
    assert (peer.wait(), command.wait()) == ("stopped by the organiser", 0)
    assert same_bits(peer.model, kept(coordinator.state_dir))


def test_a_standby_takes_over_the_steps_and_the_owner_catches_up(owner_process, machine, stand_by, trainee, log):
    owner = owner_process()
    peer = trainee([owner.address])
    wait_until(lambda: peer.step >= 3)
    standby = stand_by(owner.address)
    machine.run("standby", standby.id, "--state_dir", "run")
    wait_until(lambda: (standby.status().model_step or 0) >= peer.step)
    followed_from = peer.step
    wait_until(lambda: peer.step >= followed_from + 3)
    owner.popen.kill()
    owner.wait()
    lost_at = peer.step
    wait_until(lambda: peer.step >= lost_at + 10)

    owner = owner_process()
    owner.wait_for("Took up run run")
    wait_until(lambda: machine.store().step >= lost_at + 10 and log.count(STANDING_BY) >= 2)
    standby.stop()
    assert peer.wait() == "stopped by the organiser"
    assert owner.wait() == 0 and standby.wait(60)
    assert same_bits(peer.model, kept(standby.state_dir)) and same_bits(peer.model, kept(machine.folder / "run"))
    assert machine.store().peers[0].samples_accepted == standby.status().peers[0].samples_accepted


def test_of_two_chains_the_longer_wins_and_everybody_ends_on_it(sparse_run, stand_by, trainee, log):
    owner = sparse_run()
    standby = stand_by(*owner.addresses)
    owner.add_standby(standby.id)
    wait_until(lambda: standby.status().model_step == 0)
    standby.close()
    ours = trainee(owner)
    wait_until(lambda: ours.step >= 3)
    ours.awake.clear()
    owner.close()

    standby = stand_by()
    theirs = trainee(standby, Net())
    wait_until(lambda: theirs.step >= ours.step + 10)
    owner = sparse_run()
    ours.awake.set()
    wait_until(lambda: any(line.startswith("Another coordinator's chain") for line in log))
    wait_until(lambda: ours.step >= theirs.step)
    owner.stop()
    assert ours.wait() == theirs.wait() == "stopped by the organiser"
    assert owner.wait(60) and standby.wait(60)
    assert all(same_bits(peer.model, kept(each.state_dir)) for peer in (ours, theirs) for each in (owner, standby))


def test_a_step_that_could_not_be_written_is_filled_again(sparse_run, trainee, monkeypatch, log):
    coordinator = sparse_run(max_steps=6)
    failures = {"put_payload": 1, "install": 1}

    def fail_once(owner, name, when):
        original = getattr(owner, name)

        def failing(*args, **kwargs):
            if failures[name] and when():
                failures[name] = 0
                raise OSError(28, "No space left on device")
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, name, failing)

    monkeypatch.setattr("swarmpulse.swarm.rounds.coordinator.checkpoints._RETRY_PERIOD", 1)
    fail_once(BlobStore, "put_payload", lambda: True)
    fail_once(KeptModels, "install", lambda: coordinator._refresh._keeper._figures.progress.step == 6)
    peer = trainee(coordinator)
    assert peer.wait() == "reached step 6" and coordinator.wait(60)
    assert same_bits(peer.model, kept(coordinator.state_dir)) and not any(failures.values())


def test_steps_go_on_after_the_coordinators_network_process_has_died(sparse_run, trainee):
    coordinator = sparse_run()
    peer = trainee(coordinator)
    wait_until(lambda: peer.step >= 70)
    coordinator.pause()
    wait_until(lambda: peer.peer._link.participant.state == "paused")
    reached = coordinator.status().step
    coordinator._context.node._process.process.kill()
    coordinator.resume()
    wait_until(lambda: peer.step >= reached + 5)
