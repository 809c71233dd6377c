import itertools

from support import make_decision, make_spec
from swarmpulse.swarm.core.orders import TIME_TO_REACH_STEP, Orders


def ending(orders, now=0.0, step=None):
    halt = orders.halt(now, step)
    return halt and halt.ending


def test_the_newest_decision_stands_in_whatever_order_they_arrive():
    decisions = [make_decision(number=n, action=action) for n, action in enumerate(["pause", "resume", "pause"], 1)]
    for arrivals in itertools.permutations(decisions):
        orders = Orders(make_spec())
        for decision in arrivals:
            orders = orders.with_decision(decision)
        assert orders.decision.number == 3


def test_a_stop_is_final():
    orders = Orders(make_spec()).with_decision(make_decision())
    orders = orders.with_decision(make_decision(number=2, action="resume")).with_spec(make_spec(revision=2))
    assert ending(orders) == "organiser"


def test_old_specs_and_other_instances_change_nothing():
    orders = Orders(make_spec(revision=2))
    assert orders.with_spec(make_spec(revision=1, max_steps=1)) == orders
    assert orders.with_spec(make_spec(revision=3, instance="f" * 16)) == orders
    assert orders.with_decision(make_decision(instance="f" * 16)) == orders


def test_averaging_peers_train_up_to_the_agreed_step_and_others_stop_at_once():
    orders = Orders(make_spec(), make_decision(at_step=42))
    assert [ending(orders, step=step) for step in (41, 42, 43, None)] == [None, *["organiser"] * 3]
    assert ending(orders, now=TIME_TO_REACH_STEP, step=41) == "organiser"


def test_the_deadline_needs_no_decision_and_cuts_an_agreed_step_short():
    spec = make_spec(time_limit=100.0, pre_terminate_time=10.0)
    assert [ending(Orders(spec), now) for now in (89, 90)] == [None, "timeout"]
    assert ending(Orders(spec, make_decision(at_step=42)), now=90, step=41) == "organiser"
    assert Orders(spec).time_to_settle(90) == 5


def test_only_a_shared_step_reaches_max_steps_without_a_decision():
    orders = Orders(make_spec(max_steps=200))
    assert [ending(orders, step=step) for step in (199, 200, None)] == [None, "target", None]
