import random

import pytest

from support import make_decision, make_orders, make_spec, make_status, peer_id
from swarmpulse.swarm.control.extension import extended
from swarmpulse.swarm.control.orders import TIME_TO_REACH_STEP


def ending(orders, now=0.0, step=None, shared=True):
    halt = orders.halt(now, step, shared=shared)
    return halt and halt.ending


@pytest.mark.parametrize("seed", range(25))
def test_all_who_saw_the_same_decisions_agree_whatever_the_order_and_the_repeats(seed):
    """Two coordinators that are split give out the same numbers."""
    rng = random.Random(seed)
    actions = ["pause", "resume", "pause", "resume", "checkpoint", "stop_at", "stop"]
    decisions = [
        make_decision(
            signer=peer_id(signer),
            number=number,
            action=rng.choice(actions),
            issued_at=float(number + rng.randrange(2)),
            at_step=rng.choice([None, 50]),
        )
        for signer in (1, 2)
        for number in range(1, rng.randint(2, 5))
    ]
    expected = make_orders(*decisions)
    for _ in range(10):
        orders = make_orders()
        for decision in rng.sample(decisions * 2, 2 * len(decisions)):
            orders = orders.with_decisions([decision])
        assert orders == expected


def test_the_newest_of_pause_and_resume_stands():
    first, second, third = (make_decision(number=n, action=a) for n, a in enumerate(["pause", "resume", "pause"], 1))
    assert not make_orders(second, first).paused
    assert make_orders(third, first, second).paused


def test_a_stop_outlasts_a_resume_and_every_revision_but_an_extension():
    stop = make_decision()
    orders = make_orders(stop, make_decision(number=2, action="resume"))
    orders = orders.with_spec(make_spec(revision=2, banned=[peer_id(1)]))
    assert ending(orders) == "organiser"
    reopened = orders.with_spec(make_spec(revision=3, term=1))
    assert ending(reopened.with_decisions([stop])) is None
    assert ending(reopened.with_decisions([make_decision(term=1, number=3)])) == "organiser"


def test_the_first_of_two_stops_stands_unless_the_second_hurries_it():
    first = make_decision(at_step=40, issued_at=1.0)
    assert make_orders(make_decision(at_step=50, issued_at=2.0, number=2), first).stop == first
    assert make_orders(make_decision(issued_at=2.0, number=2), first).stop.at_step is None


def test_old_specs_and_other_instances_change_nothing():
    orders = make_orders(revision=2)
    assert orders.with_spec(make_spec(revision=1, max_steps=1)) == orders
    assert orders.with_spec(make_spec(revision=3, instance="f" * 16)) == orders
    assert orders.with_decisions([make_decision(instance="f" * 16)]) == orders


def test_a_standby_cannot_outrank_the_owner_by_claiming_a_later_term():
    assert make_orders(make_decision(term=7), make_decision(number=2)).stop.number == 2


def test_averaging_peers_train_up_to_the_agreed_step_and_others_stop_at_once():
    orders = make_orders(make_decision(at_step=42))
    assert [ending(orders, step=step) for step in (41, 42, 43, None)] == [None, *["organiser"] * 3]
    assert ending(orders, now=TIME_TO_REACH_STEP, step=41) == ending(orders, step=41, shared=False) == "organiser"


def test_a_planned_stop_holds_for_every_peer_without_a_coordinator():
    orders = make_orders(make_decision(action="stop_at", at_step=42))
    assert [ending(orders, step=step, shared=False) for step in (41, 42)] == [None, "organiser"]


def test_the_deadline_needs_no_decision_and_cuts_an_agreed_step_short():
    limit = {"time_limit": 100.0, "pre_terminate_time": 10.0}
    assert [ending(make_orders(**limit), now) for now in (89, 90)] == [None, "timeout"]
    assert ending(make_orders(make_decision(at_step=42), **limit), now=90, step=41) == "organiser"
    assert make_orders(**limit).time_for_final_sync(90) == 5


def test_only_a_shared_step_reaches_max_steps_without_a_decision():
    orders = make_orders(max_steps=200)
    assert [ending(orders, step=step) for step in (199, 200)] == [None, "target"]
    assert ending(orders, step=200, shared=False) is None


@pytest.mark.parametrize(("now", "time_limit"), [(50, 160), (1000, 1070)])
def test_more_time_adds_to_what_is_left(now, time_limit):
    spec, _ = extended(make_orders(time_limit=100.0, pre_terminate_time=10.0), make_status(), {}, 60.0, now)
    assert (spec.time_limit, spec.term) == (time_limit, 1)


@pytest.mark.parametrize(
    ("targets", "more_time", "now", "problem"),
    [
        ({"max_steps": 100}, None, 0, "no further"),
        ({"max_steps": 110}, None, 0, "would end again at once"),
        ({"max_samples": 5}, None, 0, "no --max_samples"),
        ({"max_steps": 200}, None, 500, "Add --more_time"),
        ({}, 60.0, 0, "reached step 100"),
    ],
)
def test_an_extension_that_would_not_let_the_run_go_on_is_refused(targets, more_time, now, problem):
    orders = make_orders(make_decision(cause="target"), max_steps=100, time_limit=100.0)
    with pytest.raises(ValueError, match=problem):
        extended(orders, make_status(step=120), targets, more_time, now)
