import importlib.util

import pytest

from support import ROOT, make_decision, make_orders, make_report, status_of
from swarmpulse.swarm.metrics.forecast import Forecast
from swarmpulse.swarm.metrics.progress import with_orders


def forecast_after(forecast, paces, orders, first_turn=0):
    for turn, pace in enumerate(paces, first_turn):
        status = status_of(make_report(100, steps_per_second=pace, at=5.0 * turn), now=5.0 * turn)
        status = with_orders(forecast.add_to(status, orders), orders, status.updated_at)
    return status


@pytest.mark.parametrize(
    ("orders", "eta"),
    [
        (make_orders(max_steps=1000, term=1), 900),
        (make_orders(make_decision(action="stop_at", at_step=200), max_steps=500), 100),
    ],
)
def test_the_range_follows_a_new_target(orders, eta):
    forecast = Forecast()
    stored = forecast_after(forecast, [1.0] * 100, make_orders(max_steps=500))
    for status in forecast_after(forecast, [1.0], orders, 100), with_orders(stored, orders, stored.updated_at):
        assert (status.eta_seconds, *status.eta_range) == pytest.approx((eta, 0.95 * eta, 1.05 * eta))


def test_a_lasting_change_counts_at_once_and_a_swing_does_not():
    orders = make_orders(max_steps=10_100)
    assert forecast_after(Forecast(), [0.99, 1.01] * 500 + [2.0], orders).eta_seconds == pytest.approx(5000)
    swings = [0.5] * 9 + [1.5] * 9
    assert forecast_after(Forecast(), swings * 10, orders).eta_seconds == pytest.approx(10_000, rel=0.02)


@pytest.mark.slow
def test_the_eta_is_within_a_point_of_the_usual_formula_on_every_trace():
    spec = importlib.util.spec_from_file_location("eta_benchmark", ROOT / "benchmarks/eta.py")
    spec.loader.exec_module(benchmark := importlib.util.module_from_spec(spec))
    scores = benchmark.measure(5)
    assert {trace: each for trace, each in scores.items() if each["ours"] > each["usual"] + 0.01} == {}
