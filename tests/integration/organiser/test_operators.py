"""Steering from another machine, which here is a process that is not told of the run's folder."""

import pytest

from support.callers import authorise, remote


@pytest.mark.slow
def test_only_an_authorised_key_steers_and_only_until_it_is_removed(machine, coordinate, train):
    coordinator = coordinate(max_steps=10**6)
    loop = train(coordinator, name="ada")
    key = authorise(machine, coordinator)
    assert f"added the operator {key}" in machine.run("operator", key, "--state_dir", "run")

    pause = remote(machine, coordinator, "pause", "--reason", "lunch")
    assert pause.wait() == 0 and pause.out == "Decision 1: pause (lunch). 1 of 1 peers acknowledged the pause.\n"
    mistake = remote(machine, coordinator, "ban", "nobody")
    assert mistake.wait() == 2 and "No peer has the ID or name nobody" in mistake.err
    coordinator.add_operator(key, undo=True)
    assert remote(machine, coordinator, "stop").wait() == 3
    assert (coordinator.status().state, loop.peer.reason) == ("paused", None)
    assert f"the operator {key} sent the command pause" in machine.run(
        "export", "--state_dir", "run", "--table", "events"
    )
