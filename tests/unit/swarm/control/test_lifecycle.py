import itertools
from typing import get_args

from swarmpulse.swarm.control.lifecycle import TRANSITIONS, Event, after, urgency, winning_cause
from swarmpulse.swarm.control.orders import Halt

TIMEOUT, DIVERGED, SIGNAL = Halt("timeout", "t"), Halt("diverged", "d"), Halt("terminated", "s")


def test_a_loop_that_has_stopped_never_trains_again_and_can_always_leave():
    for events in itertools.product(get_args(Event), repeat=4):
        states = list(itertools.accumulate(events, after, initial="syncing"))
        for event, state in zip(
            itertools.accumulate(events, lambda a, b: a if a in ("stop", "close") else b), states[1:], strict=True
        ):
            assert (state in ("stopping", "left")) == (event in ("stop", "close"))
    assert {after(state, "close") for state in TRANSITIONS} == {"left"}


def test_the_first_cause_wins_unless_it_would_let_ruined_weights_be_saved():
    assert [winning_cause(each) for each in ([], [TIMEOUT, SIGNAL], [TIMEOUT, DIVERGED])] == [None, TIMEOUT, DIVERGED]
    assert urgency(DIVERGED, None) > urgency(TIMEOUT, None) > urgency(None, "on battery") > urgency(None, None)
