"""When a coordinator ends a run, and at which step."""

import math
from collections import deque
from operator import attrgetter
from statistics import median

from swarmpulse.schemas.base import MAX_COUNT
from swarmpulse.schemas.decision import Action, Cause, Decision
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.schemas.status import RunStatus
from swarmpulse.swarm.core.consensus import QUORUM
from swarmpulse.swarm.core.durations import format_duration
from swarmpulse.swarm.core.orders import TIME_LIMIT_REASON, Orders
from swarmpulse.swarm.core.progress import LATELY, votes

LOSS_READINGS = 5
STEPS_AHEAD = 2
TIME_TO_START = 300.0


class Policy:
    """Looks at each turn's status. It remembers only recent losses and idle time, which a restart may safely forget."""

    def __init__(self) -> None:
        self._losses: deque[float] = deque(maxlen=LOSS_READINGS)
        self._loss_read_at = -math.inf
        self._work_at_loss_reading: tuple[int, int | None] | None = None
        self._last: RunStatus | None = None
        self.idle = 0.0
        """For how long we have seen the run make no progress."""
        self._term = 0
        self._reached_at: float | None = None
        self._work_at_opening: tuple[int, int | None] | None = None

    def review(self, orders: Orders, status: RunStatus, *, split: bool = False) -> tuple[Cause, str] | None:
        """The cause and the reason for a stop, if one is due.

        `split` says that another coordinator does not answer, so peers that we miss may be on its side.
        """
        spec, plan = orders.spec, orders.planned_stop
        if spec is None or orders.stop is not None:
            self._last = None
            return None
        if self._term != spec.term:
            self._term, self._work_at_opening = spec.term, None if status.active_peers else _work(status)
            self._losses.clear()
        if not orders.paused:
            self._read_loss(spec, status)
        self._count_idle_time(spec, status, excused=orders.paused or (split and not status.active_peers))
        reached = work_done(spec, status) or self._loss_reached(spec)
        if plan is not None and status.step is not None and status.step >= (plan.at_step or 0):
            reached = plan.reason
        if not reached:
            self._reached_at = None
        elif self._has_a_quorum(status):
            return "organiser" if plan and reached == plan.reason else "target", reached
        if orders.out_of_time(status.updated_at):
            return "timeout", TIME_LIMIT_REASON
        if reason := _most_diverged(status, orders.opened_at):
            return "diverged", reason
        if spec.stall_timeout is not None and self.idle >= spec.stall_timeout:
            return "stalled", f"stalled: no progress for {format_duration(spec.stall_timeout)}"
        return None

    def _has_a_quorum(self, status: RunStatus) -> bool:
        """The first to report must not end the run while most are still starting. But those may never start."""
        self._reached_at = status.updated_at if self._reached_at is None else self._reached_at
        starting = sum(peer.state == "syncing" for peer in status.peers)
        outnumbered = starting >= QUORUM - 1 and starting >= 2 * (status.active_peers - starting)
        return not outnumbered or status.updated_at - self._reached_at >= TIME_TO_START

    def _loss_reached(self, spec: RunSpec) -> str | None:
        if spec.target_loss is not None and len(self._losses) == LOSS_READINGS:
            smoothed = median(self._losses)
            if smoothed <= spec.target_loss:
                return f"the smoothed loss, {smoothed:.4g}, reached the target of {spec.target_loss:g}"
        return None

    def _read_loss(self, spec: RunSpec, status: RunStatus) -> None:
        """At most one reading per report period, and only after new work: a lucky batch is never counted twice."""
        due = not 0 <= status.updated_at - self._loss_read_at < spec.period
        if due and status.loss is not None and _work(status) != self._work_at_loss_reading:
            # The weighted mean follows whoever claims the most samples, so the typical peer must agree with it.
            voices = [peer.loss for peer in status.peers if votes(peer) and peer.loss is not None]
            self._losses.append(max(status.loss, median(voices)) if len(voices) >= QUORUM else status.loss)
            self._loss_read_at, self._work_at_loss_reading = status.updated_at, _work(status)

    def _count_idle_time(self, spec: RunSpec, status: RunStatus, excused: bool) -> None:
        """Only time that we saw counts, not our own sleep or outage.

        A run that has not begun is not stalled, and neither is one that has been extended and waits for its peers.
        """
        work, last, self._last = _work(status), self._last, status
        if last is None or excused or status.step is None or work != _work(last) or work == self._work_at_opening:
            self.idle = 0.0
        elif status.complete:
            gap = status.updated_at - last.updated_at
            self.idle = 0.0 if gap > spec.longest_turn else self.idle + max(0.0, gap)


def _work(status: RunStatus) -> tuple[int, int | None]:
    return status.samples_total, status.step


def work_done(spec: RunSpec, status: RunStatus) -> str | None:
    """Which amount of work has been reached, if any."""
    for target, done, wording in (
        (spec.max_steps, status.step, "reached step {}"),
        (spec.max_samples, status.samples_total, "reached {:,} samples"),
        (spec.max_tokens, status.tokens_total, "reached {:,} tokens"),
    ):
        if target is not None and done is not None and done >= target:
            return wording.format(target)
    return None


def _most_diverged(status: RunStatus, opened_at: float) -> str | None:
    """A peer leaves when it diverges, so all who were here lately count. One peer is never enough."""
    if "diverged" not in map(attrgetter("ending"), status.peers):
        return None
    since = max(opened_at, status.updated_at - LATELY)
    lately = [peer for peer in status.peers if (peer.last_report_at or 0) >= since]
    diverged = sum(peer.ending == "diverged" for peer in lately)
    return f"{diverged} of {len(lately)} peers diverged" if diverged > max(1, len(lately) / 2) else None


def decide(
    orders: Orders, status: RunStatus, signer: str, action: Action, cause: Cause, reason: str, now: float
) -> Decision:
    """The decision that follows those in `orders`."""
    assert orders.spec is not None
    if action in ("pause", "resume"):  # they rank by time, so this one must follow those that we know of
        known = [each.issued_at for kind, each in orders.standing.items() if kind in ("pause", "resume")]
        now = max([now, *(at + 0.001 for at in known)])
    in_step = action == "stop" and cause in ("target", "organiser") and not orders.paused
    return Decision(
        instance=orders.spec.instance,
        revision=orders.spec.revision,
        term=orders.spec.term,
        number=orders.last_number + 1,
        signer=signer,
        action=action,
        cause=cause,
        reason=reason,
        issued_at=now,
        at_step=_agreed_step(orders.spec, orders.last_step, status, now) if in_step else None,
    )


def _agreed_step(spec: RunSpec, last_step: int | None, status: RunStatus, now: float) -> int | None:
    """Two steps past where the swarm may be by now, given that reports are up to one period old."""
    age = now - status.updated_at + spec.period
    if status.step is None or age > 3 * (spec.refresh_period + spec.period):
        return None
    step = status.step + STEPS_AHEAD + min(int((status.steps_per_second or 0) * age), 10**6)
    return min(step, last_step or MAX_COUNT)
