"""Orders, from the API and from the command line, to real peers."""

import pytest

from support import wait_until


@pytest.mark.slow
@pytest.mark.parametrize("is_up", [True, False])
def test_eight_commands_at_once_each_print_their_own_result(coordinate, train, machine, is_up):
    coordinator = coordinate(max_steps=10**6)
    train(coordinator)
    wait_until(lambda: coordinator.status().step)
    if not is_up:
        coordinator.close()
    verbs = ["resume", "checkpoint"] * 4
    commands = [machine.swarmpulse(verb, "--state_dir", "run", "--reason", f"no. {n}") for n, verb in enumerate(verbs)]
    assert [each.wait(300) for each in commands] == [0] * 8
    assert all(f"(no. {number}). 1 of 1 peers" in each.out for number, each in enumerate(commands))
    assert len({each.out.split(":")[0] for each in commands}) == 8
