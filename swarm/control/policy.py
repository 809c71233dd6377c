"""When a coordinator ends a run, and at which step."""

from operator import attrgetter

from swarmpulse.schemas.base import MAX_COUNT
from swarmpulse.schemas.checks import FAILED_CHECKS
from swarmpulse.schemas.decision import Action, Cause, Decision
from swarmpulse.schemas.durations import format_duration
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.schemas.status import HeldOut, RunStatus
from swarmpulse.swarm.control.orders import TIME_LIMIT_REASON, Orders
from swarmpulse.swarm.control.target_loss import TargetLoss
from swarmpulse.swarm.metrics.consensus import QUORUM
from swarmpulse.swarm.metrics.progress import LATELY

STEPS_AHEAD = 2
TIME_TO_START = 300.0


class Policy:
    """Decides from each status whether to stop the run. Only the profiles in `loss` need to survive a restart."""

    def __init__(self, loss: TargetLoss | None = None) -> None:
        self.loss = loss or TargetLoss()
        self._last: RunStatus | None = None
        self.idle = 0.0
        """For how long we have seen the run make no progress."""
        self._term = 0
        self._held_out_at_opening: HeldOut | None = None
        self._reached_at: float | None = None
        self._work_at_opening: tuple[int, int | None] | None = None

    def review(self, orders: Orders, status: RunStatus, *, split: bool = False) -> tuple[Cause, str] | None:
        """The cause and the reason for a stop, if one is due.

        `split` says that another coordinator does not answer, so peers that we miss may be on its side.
        """
        spec = orders.spec
        plan = orders.planned_stop
        if spec is None or orders.stop is not None:
            self._last = None
            return None
        if self._term != spec.term:
            self._term = spec.term
            self._work_at_opening = None if status.active_peers else _work(status)
            self.loss.forget_readings()
            self._held_out_at_opening = status.held_out
        if spec.target_loss is not None and not orders.paused:
            self.loss.read(spec, status)
        self._count_idle_time(spec, status, excused=orders.paused or (split and not status.active_peers))
        reached = work_done(spec, status) or self._loss_reached(spec) or self._patience_lost(spec, status.held_out)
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
        """Whether a reached target may end the run: not while most peers are still starting, up to a time limit."""
        self._reached_at = status.updated_at if self._reached_at is None else self._reached_at
        starting = sum(peer.state == "syncing" for peer in status.peers)
        outnumbered = starting >= QUORUM - 1 and starting >= 2 * (status.active_peers - starting)
        return not outnumbered or status.updated_at - self._reached_at >= TIME_TO_START

    def _loss_reached(self, spec: RunSpec) -> str | None:
        smoothed = self.loss.smoothed
        if spec.target_loss is None or smoothed is None or smoothed > spec.target_loss:
            return None
        return f"the smoothed loss, {smoothed:.4g}, reached the target of {spec.target_loss:g}"

    def _patience_lost(self, spec: RunSpec, held_out: HeldOut | None) -> str | None:
        """A reason to stop, if the held-out loss has stopped improving. Extending the run restarts the count."""
        if spec.patience is None or held_out is None:
            return None
        then = self._held_out_at_opening
        forgiven = then.since_best if then and then.best_step == held_out.best_step else 0
        if held_out.since_best - forgiven < spec.patience:
            return None
        return f"the held-out loss has not improved since step {held_out.best_step:,}"

    def _count_idle_time(self, spec: RunSpec, status: RunStatus, excused: bool) -> None:
        """Update `idle`. Only time that we observed counts, not our own sleep or outage.

        A run that has not begun is not stalled, and neither is one that has been extended and waits for its peers.
        """
        work = _work(status)
        last = self._last
        self._last = status
        if last is None or excused or status.step is None or work != _work(last) or work == self._work_at_opening:
            self.idle = 0.0
        elif status.complete:
            gap = status.updated_at - last.updated_at
            self.idle = 0.0 if gap > spec.longest_turn else self.idle + max(0.0, gap)


def _work(status: RunStatus) -> tuple[int, int | None]:
    """The samples and step that show progress. Peers that failed checks still send batches, but those do not count."""
    if FAILED_CHECKS in status.flagged:
        return sum(peer.samples_total for peer in status.peers if FAILED_CHECKS not in peer.flags), status.step
    return status.samples_total, status.step


def work_done(spec: RunSpec, status: RunStatus) -> str | None:
    """The reason to stop if a target of steps, samples, tokens, epochs or held-out loss has been reached."""
    for target, done, wording in (
        (spec.max_steps, status.step, "reached step {}"),
        (spec.max_samples, status.credit, "reached {:,} samples"),
        (spec.max_tokens, status.token_credit, "reached {:,} tokens"),
    ):
        if target is not None and done is not None and done >= target:
            return wording.format(target)
    if spec.has_done_epochs(status.passes):
        return f"reached {spec.epochs:g} {'epoch' if spec.epochs == 1 else 'epochs'}"
    if spec.target_eval_loss is not None and status.held_out and status.held_out.loss <= spec.target_eval_loss:
        return f"reached a held-out loss of {status.held_out.loss:.4g}"
    return None


def _most_diverged(status: RunStatus, opened_at: float) -> str | None:
    """A reason to stop if most peers, and at least two, diverged. Such peers leave, so all recent peers count."""
    if "diverged" not in map(attrgetter("ending"), status.peers):
        return None
    since = max(opened_at, status.updated_at - LATELY)
    lately = [peer for peer in status.peers if (peer.last_report_at or 0) >= since]
    diverged = sum(peer.ending == "diverged" for peer in lately)
    return f"{diverged} of {len(lately)} peers diverged" if diverged > max(1, len(lately) / 2) else None


def decide(
    orders: Orders, status: RunStatus, signer: str, action: Action, cause: Cause, reason: str, now: float
) -> Decision:
    """Build the next decision, numbered after those in `orders`."""
    assert orders.spec is not None
    if action in ("pause", "resume"):  # they rank by time, so this one must follow those that we know of
        known = [each.issued_at for kind, each in orders.in_force.items() if kind in ("pause", "resume")]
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
    """The step at which all stop: two past where the swarm may be by now, as reports are up to one period old."""
    if spec.has_done_epochs(status.passes):  # the coordinator takes no step after the last epoch
        return status.step
    age = now - status.updated_at + spec.period
    if status.step is None or age > 3 * (spec.refresh_period + spec.period):
        return None
    step = status.step + STEPS_AHEAD + min(int((status.steps_per_second or 0) * age), 10**6)
    return min(step, last_step or MAX_COUNT)
