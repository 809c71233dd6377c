"""Draws a run's loss curves as an SVG that needs no script and no library."""

from collections.abc import Iterable
from statistics import fmean

from swarmpulse.schemas.history import Point

CURVES_FILE = "loss.svg"
_LEFT, _RIGHT, _TOP, _BOTTOM = 60, 620, 36, 280
_SERIES = {"loss": ("training", "#7a8699"), "eval_loss": ("evaluation", "#d9480f")}
_MOST_POINTS = 400


def draw_curves(points: list[Point]) -> str:
    curves = {field: _by_step((each.step, getattr(each, field)) for each in points) for field in _SERIES}
    drawn = [point for curve in curves.values() for point in curve] or [(0, 0.0)]
    last = max(1, *(step for step, _ in drawn))
    low = min(loss for _, loss in drawn)
    high = max(loss for _, loss in drawn)

    def x(step: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * step / last, 1)

    def y(loss: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (loss - low) / (high - low or 1), 1)

    shapes = ['<rect width="640" height="320" fill="white"/>']
    for quarter in range(5):
        loss = low + (high - low) * quarter / 4
        step = round(last * quarter / 4)
        shapes += [
            f'<path d="M{_LEFT} {y(loss)}H{_RIGHT}" stroke="#e5e7eb"/>',
            f'<text x="{_LEFT - 8}" y="{y(loss) + 4}" text-anchor="end">{loss:.3g}</text>',
            f'<text x="{x(step)}" y="{_BOTTOM + 18}" text-anchor="middle">{step:,}</text>',
        ]
    shapes.append(f'<text x="{x(last / 2)}" y="{_BOTTOM + 34}" text-anchor="middle">step</text>')
    for place, field in enumerate(filter(curves.get, curves)):
        name, colour = _SERIES[field]
        line = " ".join(f"{x(step)},{y(loss)}" for step, loss in curves[field])
        shapes += [
            f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>',
            f'<text x="{_LEFT + 110 * place}" y="20" fill="{colour}">{name} loss</text>',
        ]
    opening = (
        '<svg xmlns="http://www.w3.org/2000/svg" width="640" height="320" font-family="sans-serif" font-size="12">'
    )
    return "\n".join([opening, *shapes, "</svg>\n"])


def _by_step(readings: Iterable[tuple[int | None, float | None]]) -> list[tuple[int, float]]:
    """The mean loss at each step, thinned to about `_MOST_POINTS` steps."""
    found: dict[int, list[float]] = {}
    for step, loss in readings:
        if step is not None and loss is not None:
            found.setdefault(step, []).append(loss)
    steps = sorted(found)
    return [(step, fmean(found[step])) for step in sorted({*steps[:: len(steps) // _MOST_POINTS + 1], *steps[-1:]})]
