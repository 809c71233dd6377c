"""Taking a sparse run back to an earlier step."""

import base64
import json
import shutil
import sqlite3
from contextlib import closing

import pytest
from safetensors.torch import load_file

from support import lines_with, wait_until
from support.sparse import Net, kept, row_of, same_bits
from support.tasks import chat_task
from swarmpulse import ConfigError
from swarmpulse.peers.coordinator.store.step_record import StepRecord
from swarmpulse.swarm.rounds.chain.files import stored_head


def rest(coordinator, peer):
    """Pauses the run, and returns its step."""
    coordinator.pause()
    wait_until(lambda: row_of(coordinator, peer).state == "paused")
    return wait_until(lambda: step_in(coordinator, "latest") == coordinator.status().step and coordinator.status().step)


def step_in(coordinator, link):
    return json.loads((coordinator.state_dir / "checkpoints" / link / "swarmpulse.json").read_text())["step"]


def remove_checkpoints(coordinator, step):
    """Routine ones are written by the clock, so any step may have one."""
    for folder in coordinator.state_dir.glob(f"checkpoints/step-{step}-*"):
        shutil.rmtree(folder, ignore_errors=True)


def record(coordinator):
    return list(StepRecord(coordinator._context.database).steps())


def test_peers_follow_to_a_recent_step_and_the_credit_after_it_is_gone(sparse_run, trainee, machine, log):
    coordinator = sparse_run()
    peer = trainee(coordinator)
    wait_until(lambda: peer.step >= 40)
    last = rest(coordinator, peer)
    weights = record(coordinator)[35]
    command = machine.swarmpulse(
        "rollback", "--state_dir", coordinator.state_dir, "--to_step", 35, "--reason", "a spike"
    )
    assert command.wait() == 0 and "rolled back to step 35. Peers follow." in command.out
    status = coordinator.status()
    assert (status.step, step_in(coordinator, "latest"), step_in(coordinator, "undone")) == (35, 35, last)
    steps = record(coordinator)
    assert [each.step for each in steps if not each.undone] == list(range(36)) and steps[-1].samples == weights.samples
    assert status.samples_accepted == sum(sum(each.samples.values()) for each in steps if not each.undone)
    assert coordinator._context.spec.change == "rolled back to step 35: a spike"

    coordinator.resume()
    wait_until(lambda: lines_with(log, "The organiser has rolled the run back"))
    wait_until(lambda: coordinator.status().step > 37)
    coordinator.stop()
    assert peer.wait() and coordinator.wait(60) and same_bits(peer.model, kept(coordinator.state_dir))


def test_a_live_run_and_its_standby_go_back_to_a_checkpoint_that_the_chain_has_dropped(sparse_run, stand_by, trainee):
    coordinator = sparse_run()
    standby = stand_by(*coordinator.addresses)
    coordinator.add_standby(standby.id)
    peer = trainee(coordinator)
    wait_until(lambda: peer.step >= 3)
    early = rest(coordinator, peer)
    coordinator.checkpoint()
    wait_until(lambda: coordinator._refresh.recorder.models_kept)
    weights = stored_head(coordinator.state_dir / "steps").weights
    coordinator.resume()
    wait_until(lambda: peer.step >= early + 140)
    remove_checkpoints(coordinator, 1)
    with pytest.raises(ConfigError, match=rf"Step 1 is no longer kept\. These are: .*\b{early}, .*\d+ to \d+\."):
        coordinator.rollback(1)
    coordinator.rollback(early)
    wait_until(lambda: early < peer.step < early + 100 and early < standby.status().step < early + 100)
    coordinator.stop()
    assert peer.wait() and coordinator.wait(60) and standby.wait(60)
    assert same_bits(peer.model, kept(coordinator.state_dir)) and same_bits(peer.model, kept(standby.state_dir))
    (root,) = (each for each in record(coordinator) if each.step and each.parent is None)
    assert root.step == early and weights.encode() in base64.b64decode(root.document)


def test_an_ended_run_goes_back_without_its_coordinator_and_publishes_that(coordinate, volunteer, machine, tmp_path):
    task = chat_task(tmp_path, chats=400, evaluation={"every": 4, "samples": 8})
    with coordinate(task=task, max_steps=12) as coordinator:
        assert volunteer(coordinator).wait() and coordinator.wait(120)
        assert coordinator.status().held_out.best_step > 4
    folder = coordinator.state_dir
    command = machine.swarmpulse("rollback", "--state_dir", folder, "--to_step", 4)
    assert command.wait() == 0 and "`swarmpulse extend` reopens it" in command.out
    status = machine.status("--state_dir", folder)
    assert status["step"] == step_in(coordinator, "final") == 4 and status["held_out"] is status["loss"] is None
    assert status["passes"] < 6 * 16 / 380 and not (folder / "checkpoints/best").is_symlink()
    assert machine.swarmpulse("publish", "--state_dir", folder, "--output", "out").wait() == 0
    card = (machine.folder / "out/README.md").read_text()
    assert "rolled back to step 4" in card and "| 4 |" in card and "| 8 |" not in card
    assert load_file(machine.folder / "out/model.safetensors") and not (machine.folder / "out/chain.json").exists()

    again = coordinate(task=task)
    again.extend()
    assert volunteer(again).wait() == "reached step 12" and again.wait(120)
    assert again.status().held_out.step == step_in(again, "final") == 12 and again.status().loss > 0


def test_a_stop_that_is_under_way_ends_at_the_earlier_step_and_step_0_stays(sparse_run, trainee):
    with sparse_run() as coordinator:
        peer = trainee(coordinator)
        wait_until(lambda: coordinator.status().step and coordinator.status().step > 5)
        peer.awake.clear()
        coordinator.stop()
        assert coordinator._context.database.orders().stop.at_step > peer.step
        coordinator.rollback(0)
        wait_until(lambda: coordinator.status().step == 0)
        peer.awake.set()
        assert peer.wait() and coordinator.wait(60) and step_in(coordinator, "final") == 0
    head = stored_head(coordinator.state_dir / "steps")
    sparse_run(model=Net(seed=1))
    assert stored_head(coordinator.state_dir / "steps") == head


def test_mistakes_are_named_and_a_rollback_that_fails_is_withdrawn(coordinate, sparse_run, trainee, machine):
    with pytest.raises(ConfigError, match="Only a sparse run"):
        coordinate("dense").rollback(0)
    coordinator = sparse_run(max_steps=5)
    assert trainee(coordinator).wait() and coordinator.wait(60)
    with pytest.raises(ConfigError, match=r"is at step 5\. Name an earlier step"):
        coordinator.rollback(5)
    with pytest.raises(ConfigError, match="--to_step"):
        coordinator.rollback(-1)
    chain = coordinator._refresh._keeper._chain
    (chain.store.folder / record(coordinator)[2].digest).unlink()
    remove_checkpoints(coordinator, 3)
    command = machine.swarmpulse("rollback", "--state_dir", coordinator.state_dir, "--to_step", 3)
    assert command.wait() != 0 and "the rollback failed" in command.err
    assert coordinator.status().step == 5 and coordinator._context.spec.rollback is None

    with closing(sqlite3.connect(coordinator.state_dir / "run.db")) as database, database:
        database.execute("UPDATE steps SET credit = CAST('{}' AS BLOB) WHERE step = 4")
    with pytest.raises(ConfigError, match="The record of step 4 has been altered"):
        record(coordinator)


def test_a_batch_that_a_rollback_overtakes_is_undone_and_not_stale(sparse_run, trainee, log):
    coordinator = sparse_run()
    peer = trainee(coordinator, batch_time=1)
    wait_until(lambda: peer.step >= 3)
    peer.awake.clear()
    coordinator.rollback(1)
    wait_until(lambda: coordinator.status().model_step == 1)
    peer.awake.set()
    wait_until(lambda: peer.step == 2)
    assert peer.peer.shared_model.driver.account.work.dropped.keys() == {"undone"}
    assert not any("smaller batch" in line for line in log)
