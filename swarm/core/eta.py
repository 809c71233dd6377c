"""How far a run has come, and how long the rest will take."""

from swarmpulse.schemas.spec import RunSpec
from swarmpulse.schemas.status import RunStatus

_NEVER = 1e10  # three centuries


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
