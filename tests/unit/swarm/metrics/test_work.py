"""Every computed sample is accepted, pending or dropped, however reports lag and peers die."""

import random
from collections import Counter

import pytest

from support import make_orders, make_report, make_spec, make_status, peer_id
from swarmpulse.schemas.work import Work
from swarmpulse.swarm.metrics.credit import with_credit
from swarmpulse.swarm.metrics.ledger import Ledger
from swarmpulse.swarm.metrics.progress import aggregate
from swarmpulse.swarm.metrics.work import with_work

PEER = peer_id(1)


def figures(ledger, accepted, in_open_step, now):
    status = with_credit(aggregate(ledger, make_status(), make_orders(), now), make_spec(), {PEER: accepted}, ())
    return with_work(status, None if in_open_step is None else {PEER: accepted + in_open_step})


def ledger_of(*works):
    ledger = Ledger()
    for launch, work in enumerate(works):
        ledger.record(PEER, make_report(total=100, launch=launch, at=launch, work=work), launch, watching=False)
    return ledger


@pytest.mark.parametrize("seed", range(20))
def test_the_figures_add_up_after_each_report(seed):
    rng, ledger = random.Random(seed), Ledger()
    launch = held = delivered = accepted = in_open_step = 0
    stale, lost = 0, Counter()
    for now in range(1, 200):
        match rng.choice(["compute"] * 4 + ["send", "send", "close", "refuse", "kill"]):
            case "compute":
                held += rng.randrange(1, 9)
            case "send":
                delivered, in_open_step, held = delivered + held, in_open_step + held, 0
            case "close":
                accepted, in_open_step = accepted + in_open_step, 0
            case "refuse":
                lost["stale"] += held
                stale, held = stale + held, 0
            case "kill":
                lost["left"] += held
                launch, held, delivered, stale = launch + 1, 0, 0, 0
        work = Work(delivered=delivered, held=held, dropped={"stale": stale})
        report = make_report(total=delivered + held + stale, launch=launch, sequence=now, at=now, work=work)
        ledger.record(PEER, report, now, watching=True)
        status = figures(ledger, accepted, in_open_step, now)
        assert (status.samples_pending, status.samples_dropped) == (held + in_open_step, +lost)
        assert status.samples_total == status.samples_accepted + status.samples_pending + lost.total()


@pytest.mark.parametrize(
    ("works", "accepted", "in_open_step", "now", "pending", "dropped"),
    [
        ([Work(held=100)], 60, 40, 1, 40, {}),  # the report is older than the update
        ([Work(held=100)], 60, 0, 1000, 0, {"left": 40}),  # and its peer is lost
        ([Work(held=100), Work(held=100)], 0, 60, 1, 100, {"left": 100}),
        ([Work(dropped={"left": 100})], 60, 0, 1, 0, {"left": 40}),  # it gave up on a verdict that was on its way
        ([Work(dropped={"ended": 100})], 60, 0, 1, 0, {"ended": 40}),
        ([Work(dropped={"left": 100}), Work(dropped={"ended": 100})], 120, 0, 1, 0, {"ended": 80}),
        ([Work(delivered=100)], 70, 0, 1, 0, {"undone": 30}),
        ([Work(delivered=100)], 70, None, 1, 30, {}),  # a standby does not know the open step
        ([Work(dropped={"unheard_of": 100})], 0, 0, 1, 0, {"refused": 100}),
        ([None], 70, 0, 1, None, {}),
    ],
)
def test_the_coordinators_count_corrects_a_report(works, accepted, in_open_step, now, pending, dropped):
    status = figures(ledger_of(*works), accepted, in_open_step, now)
    assert (status.samples_pending, status.samples_dropped) == (pending, dropped)
