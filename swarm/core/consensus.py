"""Figures that a minority cannot move far. With fewer than three peers there is no minority to tell apart."""

from collections.abc import Mapping, Sequence
from statistics import median
from typing import TypeVar

Value = TypeVar("Value", int, float)

QUORUM = 3
SPEED_RATIO = 1000  # honest hardware differs by a factor of 100 or so
_LOSS_SPREADS = 8  # median absolute deviations: about five standard deviations


def reached_by_majority(values: Sequence[Value]) -> Value | None:
    """The highest value that more than half have reached."""
    return sorted(values, reverse=True)[len(values) // 2] if values else None


def loss_outliers(losses: Mapping[str, float]) -> set[str]:
    """Those further from the median than both its own size and the others' spread allow."""
    if len(losses) < QUORUM:
        return set()
    middle = median(losses.values())
    spread = median(abs(loss - middle) for loss in losses.values())
    reach = max(_LOSS_SPREADS * spread, abs(middle), 0.1)
    return {peer for peer, loss in losses.items() if abs(loss - middle) > reach}


def far_above(values: Mapping[str, Value]) -> set[str]:
    """Those more than `SPEED_RATIO` times the median."""
    if len(values) < QUORUM:
        return set()
    ceiling = SPEED_RATIO * max(median(values.values()), 1)
    return {peer for peer, value in values.items() if value > ceiling}
