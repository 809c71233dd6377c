"""Figures that a minority cannot move far. With fewer than three peers there is no minority to tell apart."""

from collections.abc import Mapping, Sequence, Set
from operator import mul
from statistics import median
from typing import TypeVar

Value = TypeVar("Value", int, float)

QUORUM = 3
_OUTLIER_SPREADS = 8  # median absolute deviations: about five standard deviations
_BAND_SPREADS, _BAND_SHARE = 2, 0.1


def reached_by_majority(values: Sequence[Value]) -> Value | None:
    """The highest value that more than half have reached."""
    return sorted(values, reverse=True)[len(values) // 2] if values else None


def far_above(values: Mapping[str, Value], ratio: float, floor: float = 0) -> set[str]:
    """Those more than `ratio` times both the median and `floor`."""
    if len(values) < QUORUM or max(values.values()) <= ratio * max(min(values.values()), floor):
        return set()
    ceiling = ratio * max(median(values.values()), floor)
    return {peer for peer, value in values.items() if value > ceiling}


def mean_loss(
    losses: Mapping[str, float], weights: Mapping[str, int], unbelieved: Set[str] = frozenset()
) -> tuple[float | None, set[str]]:
    """The weighted mean, and the peers who were not believed. The `unbelieved` only help to judge the others.

    An outlier is further from the median than both the median's size and the others' spread allow, and is left out.
    Weights are only claims too, so the mean of the rest is held within a narrow band around the median.
    """
    if not losses:
        return None, set()
    middle = median(losses.values())
    distances = [abs(loss - middle) for loss in losses.values()]
    spread = median(distances)
    reach = max(_OUTLIER_SPREADS * spread, abs(middle), 0.1)
    band = max(_BAND_SPREADS * spread, _BAND_SHARE * abs(middle))
    outliers = {peer for peer, distance in zip(losses, distances, strict=True) if distance > reach}
    left_out = outliers | unbelieved
    believed = {peer: loss for peer, loss in losses.items() if peer not in left_out} if left_out else losses
    if not believed:
        return middle, outliers
    shares = list(map(weights.__getitem__, believed))
    mean = sum(map(mul, believed.values(), shares)) / sum(shares)
    if len(losses) < QUORUM or abs(mean - middle) <= band + 1e-9 * abs(middle):
        return mean, outliers
    side = 1 if mean > middle else -1
    return middle + side * band, outliers | {peer for peer, loss in losses.items() if side * (loss - middle) > band}
