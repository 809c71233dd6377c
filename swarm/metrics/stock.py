"""Stock hivemind trainers in our ledger. They publish no totals, so theirs are estimated from step to step."""

from typing import NamedTuple

from swarmpulse.schemas.base import MAX_COUNT
from swarmpulse.schemas.ledger import Launch
from swarmpulse.schemas.report import LocalMetrics, Report
from swarmpulse.swarm.metrics.account import MISSED_REPORTS
from swarmpulse.swarm.metrics.ledger import Ledger

_LAUNCH = "0" * 16


class Sighting(NamedTuple):
    """What one read showed of a trainer that uses hivemind's own recipe."""

    peer_id: str
    metrics: LocalMetrics | None
    """None once the trainer has said goodbye."""
    expires_at: float


def record_sighting(ledger: Ledger, sighting: Sighting, now: float) -> Launch | None:
    """Enter a sighting as a report. The trainer counts as alive until its record expires, for 15 minutes at most."""
    last = ledger.latest_report(sighting.peer_id)
    if last is None and sighting.metrics is None:
        return None
    gained = _samples_between(last.metrics if last else None, sighting.metrics)
    report = Report(
        launch=_LAUNCH,
        sequence=last.sequence + 1 if last else 1,
        sent_at=now,
        period=min(300.0, max(0.05, (sighting.expires_at - now) / MISSED_REPORTS)),
        state="training" if sighting.metrics else "left",
        metrics=sighting.metrics or (last.metrics if last else None),
        samples_total=min(MAX_COUNT, (last.samples_total if last else 0) + gained),
        steps_per_second=_pace(last, sighting.metrics, now),
    )
    return ledger.record(sighting.peer_id, report, now, watching=True)


def _samples_between(before: LocalMetrics | None, after: LocalMetrics | None) -> int:
    """Estimate the samples between sightings. The count resets at each step, and unseen steps count like seen ones."""
    if after is None:
        return 0
    if before is None or after.step < before.step:
        return after.samples_accumulated
    if after.step == before.step:
        return max(0, after.samples_accumulated - before.samples_accumulated)
    unseen = after.step - before.step - 1
    return after.samples_accumulated + unseen * max(before.samples_accumulated, after.samples_accumulated)


def _pace(last: Report | None, after: LocalMetrics | None, now: float) -> float | None:
    """Steps per second, as a running mean over about a minute of sightings."""
    if last is None or last.metrics is None or after is None or now - last.sent_at < 0.01:
        return last.steps_per_second if last else None
    gap = now - last.sent_at
    seen = max(0, after.step - last.metrics.step) / gap
    if not last.steps_per_second:
        return seen or None
    return last.steps_per_second + (seen - last.steps_per_second) * min(1.0, gap / 60)
