"""How far a run has come, and how long the rest will take."""

from collections import deque
from statistics import median

from swarmpulse.schemas.spec import RunSpec
from swarmpulse.schemas.status import RunStatus

_NEVER = 1e10  # three centuries
_SHORTEST_HORIZON, _READINGS, _MARGIN = 600.0, 200, 0.05


def progress_and_eta(spec: RunSpec, last_step: int | None, status: RunStatus) -> tuple[float | None, float | None]:
    """The run ends at its first target, so the furthest fraction and the nearest finish count.

    The time limit stands in only when no amount of work is set: an ETA past the deadline is worth seeing.
    """
    goals = [
        (target, done or 0, rate)
        for target, done, rate in (
            (last_step, status.step, status.steps_per_second),
            (spec.max_samples, status.samples_total, status.samples_per_second),
            (spec.max_tokens, status.tokens_total, status.tokens_per_second),
        )
        if target is not None
    ]
    if goals:
        finishes = [max(0, target - done) / rate for target, done, rate in goals if rate]
        eta = min((finish for finish in finishes if finish < _NEVER), default=None)
        return min(1.0, max(done / target for target, done, _ in goals)), eta
    if spec.stop_time is not None and spec.stop_time > spec.started_at:
        now = status.updated_at
        fraction = (now - spec.started_at) / (spec.stop_time - spec.started_at)
        return max(0.0, min(fraction, 1.0)), max(0.0, spec.stop_time - now)
    return None, None


class Fluctuation:
    """The range says how long the rest takes if the swarm goes as fast, or as slowly, as it has gone of late."""

    def __init__(self) -> None:
        self._paces: deque[tuple[float, float]] = deque()

    def with_range(self, status: RunStatus) -> RunStatus:
        eta, left, now = status.eta_seconds, 1 - (status.progress or 0), status.updated_at
        if not eta or not left:
            return status.model_copy(update={"eta_range": None})
        # A long wait has room for swings as long as those behind us. Yesterday's say little about the next minute.
        paces = self._paces
        horizon = max(_SHORTEST_HORIZON, left / median(pace for _, pace in paces) if paces else 0)
        if not paces or abs(now - paces[-1][0]) >= horizon / _READINGS:
            paces.append((now, left / eta))
        while len(paces) > _READINGS or now - paces[0][0] > horizon:
            paces.popleft()
        ordered = sorted(pace for _, pace in paces)
        slow, fast = ordered[len(ordered) // 10], ordered[-1 - len(ordered) // 10]
        span = min(eta, left / fast) * (1 - _MARGIN), max(eta, left / slow) * (1 + _MARGIN)
        return status.model_copy(update={"eta_range": span})
