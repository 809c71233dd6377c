"""Steering from another machine, which here is a process that is not told of the run's folder."""

from support import wait_until
from support.callers import authorise, remote
from support.sparse import accepted


def test_each_order_reaches_an_invite_only_sparse_run(machine, sparse_run, trainee):
    coordinator = sparse_run(invite_only=True, max_steps=10**6)
    peer = trainee(coordinator, invitation=coordinator.invite("ada"))
    coordinator.invite("bo")
    flags = ["--invitation", coordinator.invite("me", observer=True), "--identity_path", "my.key"]
    coordinator.add_operator(authorise(machine, coordinator, *flags))
    wait_until(lambda: accepted(coordinator, peer))
    for words, answer in [
        (["checkpoint"], "1 of 1 peers saved a checkpoint"),
        (["pause"], "acknowledged the pause"),
        (["rollback", "--to_step", "{}"], "rolled back to step"),
        (["resume"], "acknowledged the resume"),
        (["extend", "--max_steps", "1e7"], "acknowledged the extension"),
        (["tune", "--learning_rate", "0.001"], "tuned learning_rate 0.003 to 0.001"),
        (["revoke", "bo"], "revoked the invitation of bo"),
        (["ban", "--undo", "ada"], None),
        (["stop", "--now"], "1 of 1 peers acknowledged the stop"),
    ]:
        order = remote(machine, coordinator, *(word.format(coordinator.status().step - 1) for word in words), *flags)
        assert (
            (order.wait() == 0 and answer in order.out)
            if answer
            else "Nobody is banned" in (order.wait() and order.err)
        )
    assert peer.wait() == "stopped by the organiser" and len(coordinator._context.database.rollbacks()) == 1


def test_a_coordinator_answers_the_stop_that_ends_it_and_one_that_is_down_is_named(machine, start_node):
    seed = start_node()
    coordinator = machine.coordinator("--initial_peers", *seed.addresses())
    coordinator.join_arguments()
    line = ["stop", "--initial_peers", *seed.addresses()]
    (refused := machine.swarmpulse(*line)).wait()
    machine.run("operator", refused.err.split()[-1], "--state_dir", "run")
    assert machine.run(*line).startswith("Decision 1: stop") and coordinator.wait() == 0
    late = machine.swarmpulse(*line)
    assert late.wait() == 3 and "gave no answer" in late.err


def test_flags_for_another_machine_never_steer_the_run_on_this_one(machine, coordinate):
    coordinator = coordinate()
    stray = machine.swarmpulse("stop", "--state_dir", "run", "--identity_path", "my.key")
    assert stray.wait() == 2 and "needs --initial_peers" in stray.err
    wordy = remote(machine, coordinator, "stop", "--reason", "x" * 2000)
    assert wordy.wait() == 2 and "Shorten it to 300" in wordy.err and coordinator.status().state == "running"
