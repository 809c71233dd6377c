"""Figures that a minority cannot move far. With fewer than three peers there is no minority to tell apart."""

from collections.abc import Mapping, Sequence
from statistics import median
from typing import TypeVar

Value = TypeVar("Value", int, float)

QUORUM = 3


def reached_by_majority(values: Sequence[Value]) -> Value | None:
    """The highest value that more than half have reached."""
    return sorted(values, reverse=True)[len(values) // 2] if values else None


def far_above(values: Mapping[str, Value], ratio: float, floor: float = 0) -> set[str]:
    """The peers whose values exceed `ratio` times both the median and `floor`."""
    if len(values) < QUORUM or max(values.values()) <= ratio * max(min(values.values()), floor):
        return set()
    ceiling = ratio * max(median(values.values()), floor)
    return {peer for peer, value in values.items() if value > ceiling}
