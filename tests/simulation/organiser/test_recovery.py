"""A coordinator's folder is restored, copied or lost while its peers train on."""

import shutil
import socket

import pytest

from support import lines_with, wait_until
from support.sparse import kept, same_bits


def back_up(coordinator, *names):
    """Of a coordinator that has been closed. Returns what puts the copy in the place of the folder."""
    folder = coordinator.state_dir
    copy = shutil.copytree(folder, folder.with_name("backup"))  # which follows links, as `scp -r` does

    def restore():
        shutil.rmtree(folder)
        shutil.copytree(copy, folder)
        for path in folder.iterdir():
            if names and path.name not in names:
                shutil.rmtree(path) if path.is_dir() else path.unlink()

    return restore


def listening_address(coordinator):
    return coordinator.addresses[0].split("/p2p/")[0]


@pytest.mark.parametrize("client_mode", [False, True])
def test_a_stop_is_obeyed_after_a_restore_from_before_an_extension(coordinate, train, machine, client_mode):
    coordinator = coordinate(max_steps=10**6)
    loops = [train(coordinator, client_mode=client_mode) for _ in range(2)]
    wait_until(lambda: coordinator.status().active_peers == 2)
    coordinator.close()
    restore = back_up(coordinator)
    with coordinate() as coordinator:
        coordinator.extend(max_steps=2 * 10**6)
        wait_until(lambda: [loop.peer.spec.max_steps for loop in loops] == [2 * 10**6] * 2)
    restore()
    stop = machine.swarmpulse("stop", "--state_dir", "run")
    assert [loop.wait() for loop in loops] == ["stopped by the organiser"] * 2
    assert stop.wait() == 0 and "2 of 2 peers acknowledged the stop" in stop.out


def test_a_stop_that_was_given_before_the_swarm_answered_is_repeated(coordinate, train, log):
    coordinator = coordinate(max_steps=10**6)
    loop = train(coordinator, client_mode=True)
    database = coordinator._context.database
    coordinator.extend(max_steps=2 * 10**6)
    wait_until(lambda: loop.peer.spec.term == 1 and coordinator.status().step)
    with database.writing():  # as if the database had been swapped under it
        database.query("DELETE FROM specs WHERE revision > 1")
        database.query("DELETE FROM decisions")
        coordinator.stop()
    assert loop.wait() == "stopped by the organiser"
    assert lines_with(log, "orders of this run that its folder lacked") and database.spec().max_steps == 2 * 10**6


@pytest.mark.parametrize("found_through", ["a seed", "its port"])
def test_the_key_alone_brings_a_run_back(coordinate, train, start_node, log, found_through):
    options = {"max_steps": 10**6}
    if found_through == "a seed":
        options["initial_peers"] = start_node().addresses()
    coordinator = coordinate(**options)
    loop = train(options.get("initial_peers", coordinator), client_mode=True)
    coordinator.extend(max_steps=2 * 10**6)
    wait_until(lambda: loop.peer.spec.term == 1 and coordinator.status().step)
    coordinator.close()
    back_up(coordinator, "identity.key")()
    if found_through == "its port":
        options["host_maddrs"] = listening_address(coordinator)
    again = coordinate(**options)
    assert lines_with(log, "Lost are its history")
    assert again._context.spec.max_steps == 2 * 10**6
    wait_until(lambda: again.status().active_peers == 1)
    again.stop()
    assert loop.wait() == "stopped by the organiser" and again.wait(60)
    assert again.status().samples_total == loop.samples


def test_a_key_that_is_used_again_after_its_run_has_ended_starts_a_new_one(coordinate, start_node):
    seeds = start_node().addresses()
    with coordinate(initial_peers=seeds) as first:
        instance = first._context.spec.instance
        first.stop()
        assert first.wait(60)
    back_up(first, "identity.key")()
    second = coordinate(initial_peers=seeds)
    assert second._context.spec.instance != instance and second.status().state != "stopped"


def test_an_invite_only_run_comes_back_with_the_key_and_any_invitation(coordinate, train):
    coordinator = coordinate(invite_only=True)
    invitation = coordinator.invite("peer")
    loop = train(coordinator, invitation=invitation, client_mode=True)
    wait_until(lambda: coordinator.status().step)
    coordinator.close()
    back_up(coordinator, "identity.key")()
    again = coordinate(invitation=invitation, host_maddrs=listening_address(coordinator))
    again.stop()
    assert loop.wait() == "stopped by the organiser" and again._context.spec.invite_only


@pytest.mark.parametrize("restored", [["steps"], []])
def test_a_sparse_run_goes_on_from_its_steps_and_never_from_step_0(sparse_run, trainee, log, restored):
    coordinator = sparse_run()
    peer = trainee(coordinator)
    wait_until(lambda: peer.step >= 3)
    coordinator.close()
    back_up(coordinator, "identity.key", *restored)()
    step = peer.step
    again = sparse_run(host_maddrs=listening_address(coordinator))
    if restored:
        wait_until(lambda: peer.step > step + 2)
        again.stop()
        assert peer.wait() and again.wait(60) and same_bits(peer.model, kept(again.state_dir))
    else:
        assert lines_with(log, "only the peers still have the model")
        again.stop()
        assert peer.wait() == "stopped by the organiser" and peer.step >= step and peer.peer.should_save


def test_a_folder_that_was_copied_with_its_links_followed_still_saves(sparse_run, trainee):
    with sparse_run(max_steps=2) as coordinator:
        assert trainee(coordinator).wait() and coordinator.wait(60)
    back_up(coordinator)()
    assert not (coordinator.state_dir / "checkpoints/final").is_symlink()
    again = sparse_run()
    again.extend(max_steps=4)
    peer = trainee(again)
    assert peer.wait() == "reached step 4" and again.wait(60)
    assert same_bits(peer.model, kept(again.state_dir)) and same_bits(peer.model, kept(again.state_dir, "latest"))


@pytest.mark.parametrize("client_mode", [False, True])
def test_a_copy_that_runs_beside_its_original_is_noticed_by_both(coordinate, train, machine, tmp_path, client_mode):
    original = coordinate()
    loop = train(original, client_mode=client_mode)
    wait_until(lambda: original.status().step)
    with original._context.database.writing():
        shutil.copytree(original.state_dir, tmp_path / "copy", ignore=shutil.ignore_patterns("*-shm"))
    with socket.create_server(("127.0.0.1", 0)) as spare:  # on another machine, its own port would be free
        port = spare.getsockname()[1]
    copy = coordinate(state_dir=tmp_path / "copy", host_maddrs=f"/ip4/127.0.0.1/tcp/{port}")
    wait_until(lambda: original.status().duplicate_coordinator and copy.status().duplicate_coordinator)
    assert "two coordinators run with one key" in machine.run("status", "--state_dir", "run")
    copy.close()
    wait_until(lambda: not original.status().duplicate_coordinator)
    original.stop()
    assert loop.wait() == "stopped by the organiser"
