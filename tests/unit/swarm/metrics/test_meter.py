import pytest

from swarmpulse.swarm.metrics.meter import Meter
from swarmpulse.swarm.metrics.pace import Pace


def test_loss_is_the_sum_over_mini_steps():
    meter = Meter(10)
    assert meter.metrics(0) is None
    meter.add(1, 2.0, 8, None, now=1)
    meter.add(1, 4.0, 8, None, now=2)
    metrics = meter.metrics(2)
    assert (metrics.loss, metrics.mini_steps, metrics.mean_loss, metrics.samples_accumulated) == (6.0, 2, 3.0, 16)
    assert meter.tokens_total is None


def test_a_heartbeat_during_a_slow_step_repeats_the_last_window():
    meter = Meter(10)
    meter.add(1, 5.0, 8, 80, now=1)
    meter.close_window()
    meter.close_window()
    assert meter.metrics(30).mean_loss == 5.0
    meter.add(2, 1.0, 8, 80, now=31)
    assert (meter.metrics(31).mean_loss, meter.samples_total, meter.tokens_total) == (1.0, 16, 160)


def test_a_downloaded_step_is_not_speed():
    meter = Meter(10)
    meter.add(1, 1.0, 1, None, now=0)
    meter.jump_to(5000)
    meter.add(5000, 1.0, 1, None, now=1)
    meter.add(5001, 1.0, 1, None, now=3)
    assert meter.steps.per_second(3) == 0.5


def test_pace_includes_the_gaps_between_bursts():
    pace, total = Pace(60), 0
    for second in range(600):
        if second % 4 == 0:  # one second of work, three of averaging
            for tick in range(10):
                total += 10
                pace.observe(total, second + tick / 10)
    assert pace.per_second(600) == pytest.approx(25, rel=0.06)


def test_pace_holds_through_steps_slower_than_its_horizon_and_ends_when_work_does():
    pace = Pace(60)
    for step in range(5):
        pace.observe(step, step * 500.0)
    assert pace.per_second(2400) == 1 / 500
    assert pace.per_second(2000 + 1501) is None


def test_pace_keeps_a_bounded_history():
    pace = Pace(60)
    for tick in range(100_000):
        pace.observe(tick, tick / 1000)
    assert len(pace._marks) < 70
    assert pace.per_second(100) == pytest.approx(1000)
