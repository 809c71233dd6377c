import random

import pytest

from support import make_decision, make_orders, make_report, make_status, peer_id, status_of
from swarmpulse.swarm.metrics.ledger import Ledger
from swarmpulse.swarm.metrics.meter import Meter
from swarmpulse.swarm.metrics.observation import MAX_LISTED_PEERS, add_history, summarise
from swarmpulse.swarm.metrics.progress import aggregate, with_orders


def flags(status):
    return {peer.id: peer.flags for peer in status.peers if peer.flags}


def test_step_is_what_more_than_half_have_reached():
    status = status_of(make_report(40), make_report(41), make_report(10**15))
    assert status.step == 41
    assert flags(status) == {peer_id(2): ["step_outlier"]}
    assert status_of(make_report(40), make_report(10**15)).step == 40


@pytest.mark.parametrize("state", ["syncing", "paused", "left"])
def test_only_training_peers_vote(state):
    others = [make_report(0, loss=9.0, state=state)] * 3
    status = status_of(make_report(40, loss=2.0), *others)
    assert (status.step, status.loss, status.samples_per_second) == (40, 2.0, 10.0)


def test_lost_peers_do_not_vote():
    assert status_of(make_report(40, at=100), make_report(1), make_report(1), now=100).step == 40


def test_peers_that_finish_between_two_refreshes_still_set_the_step():
    status = status_of(make_report(100, state="left"))
    assert (status.step, status.active_peers, status.samples_per_second) == (100, 0, None)


@pytest.mark.parametrize("seed", range(25))
def test_a_minority_cannot_move_the_step_out_of_the_honest_range(seed):
    rng = random.Random(seed)
    honest = [rng.randint(100, 110) for _ in range(rng.randint(2, 9))]
    liars = [rng.choice([0, 10**15, rng.randrange(10**6)]) for _ in range(len(honest) - 1)]
    assert min(honest) <= status_of(*map(make_report, honest + liars)).step <= max(honest)


def test_loss_is_weighted_by_samples():
    assert status_of(make_report(loss=2.0, samples=100), make_report(loss=4.0, samples=300)).loss == 3.5


def test_outliers_are_flagged_and_left_out():
    honest = [make_report(loss=2.0, samples=100), make_report(loss=4.0, samples=300)]
    status = status_of(*honest, make_report(loss=-1e9, rate=1e12))
    assert (status.loss, status.samples_per_second) == (3.5, 20.0)
    assert flags(status) == {peer_id(2): ["loss_outlier", "speed_outlier"]}


def test_an_honest_peer_a_hundred_times_faster_counts():
    status = status_of(make_report(), make_report(), make_report(rate=1000.0))
    assert (status.samples_per_second, flags(status)) == (1020.0, {})


def test_what_is_unknown_is_none():
    status = with_orders(status_of(make_report(metrics=None, state="syncing", total=0)), make_orders(), 0)
    unknown = [status.step, status.loss, status.samples_per_second, status.tokens_per_second, status.tokens_total]
    assert [*unknown, status.progress, status.eta_seconds] == [None] * 7


def test_step_and_loss_stay_when_everyone_is_gone():
    status = aggregate(Ledger(), make_status(step=7, loss=1.5), make_orders(), 1000)
    assert (status.step, status.loss) == (7, 1.5)


def eta(status, **spec):
    return with_orders(status, make_orders(**spec), status.updated_at).eta_seconds


def test_eta_halves_when_a_second_peer_doubles_the_capacity():
    first = make_report(total=1000, rate=10.0)
    assert eta(status_of(first), max_samples=2000) == 100
    assert eta(status_of(first, make_report(total=0, rate=10.0)), max_samples=2000) == 50


def test_eta_in_steps_follows_the_observed_pace_and_is_none_when_stalled():
    meter, now = Meter(10), 0.0

    def eta_now():
        report = make_report(meter.step, at=now, steps_per_second=meter.steps.per_second(now))
        return eta(status_of(report, now=now), max_steps=meter.step + 100)

    for seconds_a_step, expected in (8, 800), (4, 400):
        for _ in range(30):
            now += seconds_a_step
            meter.add((meter.step or 0) + 1, 1.0, 8, None, now)
        assert eta_now() == pytest.approx(expected)
    now += 61
    assert eta_now() is None


def test_the_nearest_target_counts_and_the_time_limit_stands_in_for_none():
    status = status_of(make_report(10, total=900, rate=10.0, steps_per_second=1.0, at=25), now=25)
    both = with_orders(status, make_orders(max_steps=100, max_samples=1000, time_limit=30.0), 25)
    assert (both.progress, both.eta_seconds) == (0.9, 10)
    timed = with_orders(status, make_orders(time_limit=110.0, pre_terminate_time=10.0), 25)
    assert (timed.progress, timed.eta_seconds, timed.deadline) == (0.25, 75, 110)


def test_a_paused_run_has_no_eta():
    orders = make_orders(make_decision(action="pause"), max_samples=100)
    status = with_orders(status_of(make_report()), orders, 0)
    assert (status.state, status.eta_seconds) == ("paused", None)


def test_an_observer_adds_the_coordinators_memory_to_what_it_sees():
    kept = status_of(make_report(total=1500), make_report(total=70), make_report(total=5, state="left"))
    status = add_history(status_of(make_report(total=500), make_report(total=100)), summarise(kept, "0" * 16).status)
    assert status.samples_total == 1605
    assert [(peer.samples_total, peer.state) for peer in status.peers] == [
        (1500, "training"),
        (100, "training"),
        (5, "left"),
    ]


def test_a_summary_is_bounded_but_keeps_the_total():
    summary = summarise(status_of(*[make_report(total=1)] * 500), "0" * 16)
    assert (len(summary.status.peers), summary.status.samples_total) == (MAX_LISTED_PEERS, 500)


def test_a_run_that_ended_while_the_coordinator_was_down_gets_its_last_step():
    early, last = make_report(50, state="left"), make_report(200, state="left", at=1000)
    assert status_of(early, early, early, last, last, now=5000).step == 200


def test_an_absurd_sample_count_does_not_carry_the_loss():
    status = status_of(make_report(loss=3.0), make_report(loss=3.0), make_report(loss=0.0, samples=10**12))
    assert (status.loss, flags(status)) == (3.0, {peer_id(2): ["counter_jumped"]})
    status = status_of(make_report(loss=3.0), make_report(loss=3.0), make_report(loss=0.0, samples=10**12, total=10))
    assert (status.loss, flags(status)) == (pytest.approx(2.7), {peer_id(2): ["loss_outlier"]})
