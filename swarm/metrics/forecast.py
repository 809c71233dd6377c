"""The pace to expect for the rest of a run, from the paces that it has had.

A swarm whose peers come and go swings around a mean, and will return to it. A swarm that has doubled will not. So the
forecast forgets what came before the last lasting change, and expects the present pace to fade into the mean since.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, pairwise
from statistics import fmean

from swarmpulse.schemas.status import RunStatus
from swarmpulse.swarm.control.orders import Orders
from swarmpulse.swarm.metrics.eta import nearest_goal

_COUNTERS = {"steps_per_second": "step", "samples_per_second": "credit", "tokens_per_second": "token_credit"}
_READINGS = 200
_LASTING_CHANGE = 7.0  # standard deviations between the paces before and after
_SHORTEST_LOOK_BACK = 600.0
_MARGIN = 0.05
_MOST_CORRECTION = 1.25
_PRIOR_SECONDS = 120.0
_PRIOR_COUNT = 100  # steps are few and discrete, so their early counts are noisy


class Forecast:
    """Forecasts the ETA from a coordinator's readings of each rate. A restart begins again with the present pace."""

    def __init__(self) -> None:
        self._series: dict[str, _Series] = defaultdict(_Series)
        self._calibrations: dict[str, _Calibration] = defaultdict(_Calibration)

    def add_to(self, status: RunStatus, orders: Orders) -> RunStatus:
        """Add the ETA for the nearest goal, its range, and the rate from which `with_orders` recomputes that ETA."""
        for name, counter in _COUNTERS.items():
            rate = getattr(status, name)
            self._calibrations[name].add(status.updated_at, rate, getattr(status, counter))
            if rate:
                self._series[name].add(status.updated_at, rate)
        goal = nearest_goal(orders, status.model_copy(update={"expected_rates": {}}))
        if goal is None or not goal.left:
            return status.model_copy(update={"expected_rates": {}, "eta_range": None})
        series = self._series[goal.rate_name]
        factor = self._calibrations[goal.rate_name].factor
        expected = factor * series.expected(goal.seconds_left)
        eta = goal.left / expected
        slow, fast = (factor * rate for rate in series.extremes(max(eta, _SHORTEST_LOOK_BACK)))
        span = min(eta, goal.left / fast) * (1 - _MARGIN), max(eta, goal.left / slow) * (1 + _MARGIN)
        return status.model_copy(
            update={"expected_rates": {goal.rate_name: expected}, "eta_seconds": eta, "eta_range": span}
        )


class _Calibration:
    """Corrects the rates by the work that arrived. They overstate: a vanished peer counts for three more reports."""

    def __init__(self) -> None:
        self.factor = 1.0
        self._promised = self._counted = 0.0
        self._last: tuple[float, float, int] | None = None

    def add(self, now: float, rate: float | None, done: int | None) -> None:
        last = self._last
        self._last = (now, rate, done) if rate and done is not None else None
        if last is None or not rate or done is None or now <= last[0] or done < last[2]:
            return
        self._promised += (now - last[0]) * (rate + last[1]) / 2
        self._counted += done - last[2]
        if self._counted:
            prior = _PRIOR_COUNT + _PRIOR_SECONDS * rate
            factor = (self._counted + prior) / (self._promised + prior)
            self.factor = max(1 / _MOST_CORRECTION, min(factor, _MOST_CORRECTION))


class _Series:
    """Evenly spaced readings of one rate, thinned as they grow, and the newest one."""

    def __init__(self) -> None:
        self._rates: list[float] = []
        self._spacing = 0.0
        self._kept_at = -math.inf
        self._present = 0.0

    def add(self, now: float, rate: float) -> None:
        self._present = rate
        gap = abs(now - self._kept_at)
        if gap < 0.9 * self._spacing:
            return
        if len(self._rates) == 1:
            self._spacing = min(max(gap, 0.01), 60.0)
        self._rates.append(rate)
        self._kept_at = now
        if len(self._rates) > _READINGS:
            self._rates = self._rates[::2]
            self._spacing *= 2

    def expected(self, seconds: float) -> float:
        """The mean rate over the next `seconds`."""
        rates = _since_last_change([*self._rates, self._present])
        mean = fmean(rates)
        swing = _time_to_fade(rates, mean) * self._spacing
        share = swing / seconds * -math.expm1(-seconds / swing) if swing else 0.0
        return mean + share * (self._present - mean)

    def extremes(self, seconds: float) -> tuple[float, float]:
        """The 10th and the 90th percentile of the rate over the last `seconds`."""
        count = math.ceil(seconds / self._spacing) if self._spacing else 1
        ordered = sorted([*self._rates[-count:], self._present])
        return ordered[len(ordered) // 10], ordered[-1 - len(ordered) // 10]


def _since_last_change(rates: Sequence[float]) -> Sequence[float]:
    """The rates since the last lasting change, by binary segmentation: cut while the two means are far apart."""
    while (count := len(rates)) > 2:
        mean = fmean(rates)
        sums = accumulate(rate - mean for rate in rates[:-1])
        explained, cut = max((total**2 * count / (at * (count - at)), at) for at, total in enumerate(sums, 1))
        variance = (sum((rate - mean) ** 2 for rate in rates) - explained) / (count - 2)
        if (fmean(rates[cut:]) - fmean(rates[:cut])) ** 2 <= _LASTING_CHANGE**2 * max(variance, 0.0):
            break
        rates = rates[cut:]
    return rates


def _time_to_fade(rates: Sequence[float], mean: float) -> float:
    """How many readings a swing lasts: half what their autocorrelation suggests, since peers smooth their rates."""
    variance = sum((rate - mean) ** 2 for rate in rates)
    change = sum((later - earlier) ** 2 for earlier, later in pairwise(rates))
    return variance / change if change else 0.0
