import random

import pytest

from support import make_status, peer_id
from swarmpulse.schemas.status import PeerStatus
from swarmpulse.swarm.metrics.alerts import LOSS_SPIKE, Alerts, Rule


def changes(rule, statuses):
    alerts = Alerts([Rule.parse(rule)] if rule else [], {})
    return [(status.updated_at, each.began) for status in statuses for each in alerts.review(status)]


def losses(values):
    return [make_status(float(turn), loss=value, samples_total=turn) for turn, value in enumerate(values)]


def test_a_rule_must_hold_without_a_break_for_its_time():
    peers = {0: 2, 500: 3, 510: 2, 1100: 2, 1110: 1, 1500: 0, 1600: 3, 1700: 3}
    statuses = [make_status(float(at), active_peers=count) for at, count in peers.items()]
    assert changes("active_peers < 3 for 10m", statuses) == [(1110, True), (1600, False)]


def test_an_unknown_figure_and_the_end_of_the_run_change_nothing():
    statuses = [make_status(float(at), eval_loss=loss) for at, loss in enumerate([None, 5.0, None, 5.0, 3.0])]
    assert changes("eval_loss>4", statuses) == [(1, True), (4, False)]
    assert changes("active_peers < 1", [make_status(state="stopped")]) == []


def test_a_run_in_which_nobody_trains_has_no_speed_but_a_paused_one_is_no_news():
    statuses = [make_status(0.0), make_status(1.0, samples_total=5, state="paused"), make_status(2.0, samples_total=5)]
    assert changes("samples_per_second <= 1e-1", statuses) == [(2, True)]
    no_rate = [
        make_status(float(at), samples_total=5, peers=[PeerStatus(id=peer_id(0), state="training")]) for at in (0, 60)
    ]
    assert changes("samples_per_second < 1", no_rate) == []
    assert changes("samples_per_second < 1 for 1m", no_rate) == [(60, True)]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "not a rule"),
        ("loss", "not a rule"),
        ("loss > nan", "not a rule"),
        ("loss = 4", "not a rule"),
        ("loss > 4 for ever", "not a duration"),
        ("active_peer < 3", "did you mean active_peers"),
        ("val_loss > 3", "write user/val_loss"),
        ("x" * 10**6, "not a rule"),
    ],
    ids=lambda each: each[:20],
)
def test_a_bad_rule_is_named(text, problem):
    with pytest.raises(ValueError, match=problem):
        Rule.parse(text)


def test_a_custom_metric_may_have_a_figures_name():
    assert Rule.parse("user/val_loss > 1").read(make_status(user_metrics={"val_loss": 3.0})) == 3
    assert Rule.parse("user/loss > 1").read(make_status(loss=2.0, user_metrics={"loss": 3.0})) == 3


@pytest.mark.parametrize("seed", range(20))
def test_a_noisy_falling_loss_is_no_spike_and_a_jump_is_one(seed):
    rng = random.Random(seed)
    floor, noise = rng.choice([0.01, 2.0]), rng.choice([0, 0.02, 0.05])
    calm = [(floor + 5 / (1 + turn / 20)) * rng.gauss(1, noise) for turn in range(500)]
    assert changes(None, losses(calm)) == []
    jump = [each + 3 * (300 <= turn < 310) for turn, each in enumerate(calm)]
    (began, *ended) = changes(None, losses(jump))
    assert began == (300, True) and len(ended) == 1 and 317 <= ended[0][0] < 322


def test_a_loss_that_swings_is_one_spike():
    assert changes(None, losses([2.0] * 10 + [9.0, 2.0, 2.0] * 20 + [2.0] * 10)) == [(10, True), (75, False)]


def test_a_spike_in_a_noisy_loss_ends_soon_after_it():
    noisy = [0.7, 1.0, 1.3] * 20
    assert changes(None, losses([*noisy, 9.0, *noisy])) == [(60, True), (68, False)]


def test_a_loss_that_stays_up_becomes_usual_and_a_restart_repeats_nothing():
    assert changes(None, losses([2.0] * 10 + [9.0] * 700)) == [(10, True), (610, False)]
    restarted = Alerts([], {LOSS_SPIKE: 2.0, "a rule that was dropped": 1.0})
    assert [each.began for status in losses([9.0] + [2.1] * 8) for each in restarted.review(status)] == [False]
    assert restarted.firing == {}
