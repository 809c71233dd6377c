"""When a step is called for, how old work may be, and which chain wins."""

import itertools
import random

import pytest

from support import make_decision, make_orders, make_spec
from swarmpulse.schemas.rounds import Head, RoundState
from swarmpulse.swarm.control.failover import best_chain, coordinator_mode, leader, role_of, takeover_time
from swarmpulse.swarm.rounds.coordinator.planner import RoundPlanner
from swarmpulse.swarm.rounds.staleness import PeerPosition, must_wait


def test_a_step_is_called_for_once_when_the_promises_fill_it():
    planner = RoundPlanner(100, 0)
    planner.hear("fast", True, 90, 1)
    planner.review(1)
    assert (planner.call, planner.missing) == (0, 10)
    planner.hear("slow", True, 10, 2)
    for now in 2, 2.5:
        planner.review(now)
        assert (planner.call, planner.full) == (1, True)


@pytest.mark.parametrize("seed", range(20))
def test_a_peer_that_promises_and_never_delivers_holds_up_no_step_for_long(seed):
    rng, planner = random.Random(seed), RoundPlanner(100, 0)
    pending = received = answered = 0
    closed_at = [0.0]
    for tick in range(1, 1000):
        now = tick / 10
        pending += 1  # alone, it would fill a step in ten seconds
        planner.hear("honest", True, pending, now)
        if rng.random() < 0.05:
            planner.hear("silent", True, rng.randint(1, 99), now)
        planner.review(now)
        if planner.call > answered:
            planner.delivered("honest", pending, now)
            answered, received, pending = planner.call, received + pending, 0
        if received >= 100:
            planner.open_step(now)
            received = 0
            closed_at.append(now)
    assert len(closed_at) > 6 and max(b - a for a, b in itertools.pairwise(closed_at)) < 15


@pytest.mark.parametrize(
    ("position", "waits"),
    [
        (PeerPosition(0, 90, 0, False), False),
        (PeerPosition(0, 100, 0, False), True),
        (PeerPosition(0, 10, 50, True), False),
        (PeerPosition(1, 20, 50, False), True),
        (PeerPosition(3, 0, 0, False), True),
    ],
)
def test_a_peer_computes_on_while_its_update_travels_but_not_without_end(position, waits):
    assert must_wait(position, batch_size=10, target=100) == waits


def state(step, mode="leading", closed_at=0.0):
    head = Head(digest="0" * 64, step=step, closed_at=closed_at, snapshot="0" * 64, snapshot_step=0)
    return RoundState(session="0" * 16, version=0, head=head, mode=mode)


def test_all_choose_the_same_chain_in_whatever_order_they_hear_of_them():
    states = {"short": state(5, closed_at=9.0), "long": state(6), "later": state(6, "standing_by", 1.0)}
    for order in itertools.permutations(states.items()):
        assert (best_chain(dict(order)), leader(dict(order))) == ("later", "long")
    assert leader({"standby": state(1, "standing_by")}) is None


def test_only_a_named_standby_takes_over_and_only_from_a_silent_owner():
    standby = "12D3KooW" + "a" * 44
    spec = make_spec(standbys=[standby])
    long = takeover_time(spec) + 0.1
    cases = [("owner", long), (standby, 0), (standby, long), ("other", long)]
    roles = [role_of(who, "owner", spec, silence) for who, silence in cases]
    assert roles == ["owner", "standing_by", "taken_over", "unauthorised"]


def test_a_stopped_run_goes_on_to_its_step_only_while_anybody_works():
    orders = make_orders(make_decision(at_step=10))
    duties = [coordinator_mode(orders, step, 0, can_step=can) for step, can in [(9, True), (9, False), (10, True)]]
    assert duties == ["leading", "final", "final"]
    assert coordinator_mode(make_orders(make_decision(action="pause")), 0, 0, can_step=False) == "paused"


def test_a_newcomer_fills_half_a_step_for_as_long_as_another_peer_advances():
    planner = RoundPlanner(100, 0)
    planner.hear("old", True, 10, 0)
    planner.hear("new", True, 10**6, 0, is_new=True)
    planner.review(0)
    assert (planner.call, planner.missing, planner.room("new"), planner.room("old")) == (1, 40, 50, None)
    assert planner.others_work("new")
    planner.delivered("old", 10, 0)
    planner.delivered("new", 50, 0)
    for now, calls in (1, 1), (16, 2):
        planner.hear("old", True, 0, now)
        planner.hear("new", True, 50, now, is_new=True)
        planner.review(now)
        assert planner.call == calls
    assert not planner.others_work("new")


def test_a_lone_newcomer_is_called_for_each_half():
    planner = RoundPlanner(100, 0)
    for call in 1, 2:
        planner.hear("new", True, 50, call, is_new=True)
        planner.review(call)
        assert (planner.call, planner.room("new")) == (call, 50)
        planner.delivered("new", 50, call)


def test_a_rollback_beats_any_longer_chain():
    def state(step, rollback):
        head = Head(digest="0" * 64, step=step, closed_at=1.0, snapshot="0" * 64, snapshot_step=0, rollback=rollback)
        return RoundState(session="0" * 16, version=1, head=head, mode="leading")

    assert best_chain({"long": state(900, 0), "back": state(3, 7)}) == "back"
