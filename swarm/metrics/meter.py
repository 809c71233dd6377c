"""A peer's own counts, turned into the numbers of a report."""

from dataclasses import dataclass

from swarmpulse.schemas.base import MAX_COUNT, MAX_MAGNITUDE
from swarmpulse.schemas.report import LocalMetrics
from swarmpulse.schemas.spec import DEFAULT_REPORT_PERIOD
from swarmpulse.swarm.metrics.pace import Pace

HORIZON_IN_PERIODS = 6
MAX_SKIPPED_BATCHES = 20  # non-finite batches in a row. A gradient scaler needs fewer to find its scale


@dataclass(slots=True)
class _Window:
    batches: int = 0
    samples: int = 0
    losses: int = 0
    loss_sum: float = 0.0


class Meter:
    """Sums a loop's batches into totals, rates and the metrics of the next report."""

    def __init__(self, report_period: float = DEFAULT_REPORT_PERIOD) -> None:
        self.step = 0
        self._has_step = False
        self.batches = 0
        self.samples_total = 0
        self.tokens_total: int | None = None
        self.steps, self.samples, self.tokens = (Pace(HORIZON_IN_PERIODS * report_period) for _ in range(3))
        self._open = _Window()
        self._closed = _Window()

    def set_period(self, report_period: float) -> None:
        for pace in self.steps, self.samples, self.tokens:
            pace.horizon = HORIZON_IN_PERIODS * report_period

    def add(self, step: int, loss: float | None, samples: int, tokens: int | None, now: float) -> None:
        """Count one batch. `loss` is its mean, and finite."""
        self.step = step
        self._has_step = True
        self.steps.observe(step, now)
        self.samples_total = min(self.samples_total + samples, MAX_COUNT)
        self.samples.observe(self.samples_total, now)
        if tokens is not None:
            self.tokens_total = min((self.tokens_total or 0) + tokens, MAX_COUNT)
            self.tokens.observe(self.tokens_total, now)
        self.batches += 1
        self._open.batches += 1
        self._open.samples += samples
        if loss is not None:
            self._open.losses += 1
            self._open.loss_sum += loss

    def jump_to(self, step: int) -> None:
        """Take a step that was downloaded rather than trained, which says nothing about speed."""
        self.step = step
        self._has_step = True
        self.steps.reset()

    def forget_pace(self) -> None:
        """Reset the rates after a pause, whose length says nothing about speed."""
        for pace in self.steps, self.samples, self.tokens:
            pace.reset()

    def metrics(self, now: float) -> LocalMetrics | None:
        """The metrics of the batches since `close_window`. With none, as in a slow step, the last window repeats."""
        if not self._has_step:
            return None
        window = self._open if self._open.batches else self._closed
        return LocalMetrics(
            step=self.step,
            samples_per_second=self.samples.per_second(now) or 0.0,
            samples_accumulated=min(window.samples, MAX_COUNT),
            loss=max(-MAX_MAGNITUDE, min(window.loss_sum, MAX_MAGNITUDE)),
            mini_steps=window.losses,
        )

    def close_window(self) -> None:
        if self._open.batches:
            self._open, self._closed = _Window(), self._open
