"""How far a run has come, and how long the rest will take."""

import math
from typing import NamedTuple

from swarmpulse.schemas.status import RunStatus
from swarmpulse.swarm.control.orders import Orders

_NEVER = 1e10  # three centuries


class Goal(NamedTuple):
    """An amount of work at which the run ends."""

    rate_name: str
    target: int
    done: int
    rate: float | None

    @property
    def left(self) -> int:
        return max(0, self.target - self.done)

    @property
    def seconds_left(self) -> float:
        return self.left / self.rate if self.rate else _NEVER


def progress_and_eta(orders: Orders, status: RunStatus) -> tuple[float | None, float | None]:
    """The fraction done and the seconds left. The run ends at its first goal, so each takes the most advanced one.

    The time limit stands in only when no amount of work is set: an ETA past the deadline is worth seeing.
    """
    if goals := _goals(orders, status):
        nearest = nearest_goal(orders, status)
        return min(1.0, max(goal.done / goal.target for goal in goals)), nearest and nearest.seconds_left
    spec = orders.spec
    if spec is not None and spec.stop_time is not None and spec.stop_time > spec.started_at:
        now = status.updated_at
        fraction = (now - spec.started_at) / (spec.stop_time - spec.started_at)
        return max(0.0, min(fraction, 1.0)), max(0.0, spec.stop_time - now)
    return None, None


def nearest_goal(orders: Orders, status: RunStatus) -> Goal | None:
    """The goal that will be reached first, or None while there is no progress towards any."""
    goals = [goal for goal in _goals(orders, status) if goal.seconds_left < _NEVER]
    return min(goals, key=lambda goal: goal.seconds_left, default=None)


def _goals(orders: Orders, status: RunStatus) -> list[Goal]:
    spec = orders.spec
    assert spec is not None
    sequences = spec.corpus.sequences if spec.corpus else 0
    in_epochs = math.ceil(spec.epochs * sequences) if spec.epochs and sequences else None
    return [
        Goal(name, target, done or 0, rate and status.expected_rates.get(name, rate))
        for name, target, done, rate in (
            ("steps_per_second", orders.last_step, status.step, status.steps_per_second),
            ("samples_per_second", in_epochs, round((status.passes or 0) * sequences), status.samples_per_second),
            ("samples_per_second", spec.max_samples, status.credit, status.samples_per_second),
            ("tokens_per_second", spec.max_tokens, status.token_credit, status.tokens_per_second),
        )
        if target is not None
    ]
