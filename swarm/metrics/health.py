"""Honest trouble that an organiser should see: peers who lag, whose rounds fail, or whose weights have drifted off."""

import math
from collections import defaultdict
from collections.abc import Mapping
from statistics import median

from swarmpulse.schemas.report import Report, Sketch
from swarmpulse.swarm.metrics.account import MISSED_REPORTS, Account

_STEPS_OF_SLACK = 2
_WEIGHTS_TOLERANCE = 1e-3  # relative to the weights' norm. Rounding stays far below it
_SKETCH_INTERVALS = (1, 4, 16, 64)


def troubled(training: list[Account], step: int | None, steps_per_second: float | None) -> dict[str, set[str]]:
    averaging = {each.id: found for each in training if each.unusual and (found := each.latest.report.averaging)}
    behind = [each for each in training if step and (each.row.step or 0) < step - _STEPS_OF_SLACK]
    return {
        "straggler": {each.id for each in behind if _lags(each.latest.report, step or 0, steps_per_second or 0)},
        "averaging_failed": {peer for peer, each in averaging.items() if each.failing},
        "weights_differ": _odd_weights({peer: each.sketches for peer, each in averaging.items()}),
    }


def _lags(report: Report, step: int, pace: float) -> bool:
    """Whether a peer lags more than its report's age explains and, if it shares no weights, is under half way."""
    if report.metrics is None or (report.averaging is None and report.metrics.step >= step / 2):
        return False
    return step - report.metrics.step > _STEPS_OF_SLACK + pace * MISSED_REPORTS * report.period


def keep_sketch(kept: list[Sketch], new: Sketch) -> list[Sketch]:
    """Add `new`, and keep the latest sketch at a multiple of each interval, so that peers have a step in common."""
    earlier = [new, *(each for each in kept if each.step < new.step)]
    found = (next((each for each in earlier if each.step % interval == 0), None) for interval in _SKETCH_INTERVALS)
    return list({each.step: each for each in found if each}.values())


def _odd_weights(sketches: Mapping[str, list[Sketch]]) -> set[str]:
    """The peers far from the median sketch, at their newest step that most have. Two alone are both flagged."""
    by_step: dict[int, dict[str, Sketch]] = defaultdict(dict)
    for peer, own in sketches.items():
        for sketch in own:
            by_step[sketch.step][peer] = sketch
    voters = sum(map(bool, sketches.values()))
    differs: dict[str, bool] = {}
    for step in sorted(step for step, found in by_step.items() if len(found) > voters / 2):
        found = by_step[step]
        middle = [median(values) for values in zip(*(each.values for each in found.values()), strict=True)]
        allowed = _WEIGHTS_TOLERANCE * median(each.norm for each in found.values())
        differs |= {peer: math.dist(each.values, middle) > allowed for peer, each in found.items()}
    return {peer for peer, odd in differs.items() if odd}
