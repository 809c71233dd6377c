"""What the run's coordinators have ordered, and what that means for a peer.

- A higher revision of the spec replaces a lower one.
- Of each kind of decision, the highest ranking one stands. The ranking is total, so replays change nothing, and all who
  have seen the same decisions agree, in whatever order and from whichever coordinator they came.
- A stop is final within its term. Only the owner starts a new term, by extending the run.
- The deadline and a planned stop hold without a coordinator, and so does `max_steps` for peers that share one step.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Self

from swarmpulse.schemas.decision import Action, Decision
from swarmpulse.schemas.report import Ending
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.schemas.status import RunState

TIME_TO_REACH_STEP = 600.0  # peers give up on a stop's agreed step after this long
TIME_LIMIT_REASON = "the time limit was reached"

EXIT_CODES: dict[Ending, int] = {
    "target": 0,
    "organiser": 0,
    "finished": 0,
    "already_ended": 0,
    "failed": 1,
    "disconnected": 3,
    "shut_out": 3,
    "diverged": 4,
    "stalled": 5,
    "timeout": 124,
    "interrupted": 130,
    "terminated": 143,
}


@dataclass(frozen=True, slots=True)
class Halt:
    """Why a peer ends its training."""

    ending: Ending
    reason: str
    shared: bool = False
    """Whether all peers are ending, so that those that average should agree on their last weights."""
    lacks_weights: bool = False
    """The peer never got the run's weights."""
    detail: str | None = None

    @property
    def failure(self) -> str | None:
        """What to tell the swarm, if this peer has ended for trouble of its own."""
        if self.shared or self.ending not in ("failed", "diverged", "disconnected", "shut_out"):
            return None
        return f"{self.reason}: {self.detail}" if self.detail else self.reason

    @property
    def allows_saving(self) -> bool:
        """False if a save would replace the last checkpoint with something worse."""
        return self.ending not in ("diverged", "already_ended") and not self.lacks_weights


def _precedence(decision: Decision) -> tuple[float, float, float, str]:
    if decision.action == "stop":  # the earliest stop wins, but an immediate one beats one at a later step
        return decision.term, decision.at_step is None, -decision.issued_at, decision.signer
    if decision.action in ("pause", "resume"):  # by time, since partitioned coordinators number independently
        return decision.term, decision.issued_at, decision.number, decision.signer
    return decision.term, decision.number, decision.issued_at, decision.signer


@dataclass(frozen=True, slots=True)
class Orders:
    """A run's spec and the decisions in force. It never changes: `with_spec` and `with_decisions` make new ones."""

    spec: RunSpec | None = None
    in_force: dict[Action, Decision] = field(default_factory=dict)
    last_number: int = 0

    def with_spec(self, spec: RunSpec) -> Self:
        """These orders with `spec`, if it is a later revision. Another `instance` is another run, and is ignored."""
        if self.spec is None or (spec.instance == self.spec.instance and spec.revision > self.spec.revision):
            return replace(self, spec=spec)
        return self

    def with_decisions(self, decisions: Iterable[Decision]) -> Self:
        """These orders with `decisions`. One from a term that our spec has not reached is ignored: offer it again."""
        in_force = dict(self.in_force)
        last_number = self.last_number
        for new in decisions:
            if self.spec is not None and new.instance == self.spec.instance and new.term <= self.spec.term:
                in_force[new.action] = max(in_force.get(new.action, new), new, key=_precedence)
                last_number = max(last_number, new.number)
        return replace(self, in_force=in_force, last_number=last_number)

    @property
    def latest(self) -> Decision | None:
        """The decision that peers should be answering."""
        others = [each for action, each in self.in_force.items() if action not in ("stop", "stop_at")]
        others += filter(None, [self.planned_stop])
        return self.stop or max(others, key=lambda each: (each.number, each.issued_at), default=None)

    @property
    def stop(self) -> Decision | None:
        return self._in_this_term("stop")

    @property
    def planned_stop(self) -> Decision | None:
        return self._in_this_term("stop_at")

    @property
    def pause(self) -> Decision | None:
        pause = self.in_force.get("pause")
        resume = self.in_force.get("resume")
        lifted = pause is not None and resume is not None and _precedence(resume) > _precedence(pause)
        return None if lifted or self.stop else pause

    @property
    def paused(self) -> bool:
        return self.pause is not None

    @property
    def checkpoint_number(self) -> int:
        return self.in_force["checkpoint"].number if "checkpoint" in self.in_force else 0

    @property
    def opened_at(self) -> float:
        """When the run was last extended, or else 0."""
        return self.in_force["extend"].issued_at if "extend" in self.in_force else 0.0

    @property
    def last_step(self) -> int | None:
        """The step at which the run ends, if it has one."""
        steps = [self.spec.max_steps if self.spec else None, self.planned_stop.at_step if self.planned_stop else None]
        return min((step for step in steps if step is not None), default=None)

    def _in_this_term(self, action: Action) -> Decision | None:
        decision = self.in_force.get(action)
        return decision if decision and self.spec and decision.term == self.spec.term else None

    def out_of_time(self, now: float) -> bool:
        stop_time = self.spec.stop_time if self.spec else None
        return stop_time is not None and now >= stop_time

    def has_ended(self, now: float) -> bool:
        return self.stop is not None or self.out_of_time(now)

    def run_state(self, now: float) -> tuple[RunState, str | None]:
        if stop := self.stop:
            return "timed_out" if stop.cause == "timeout" else "stopped", stop.reason
        if self.out_of_time(now):
            return "timed_out", TIME_LIMIT_REASON
        if pause := self.pause:
            return "paused", pause.reason
        return "running", None

    def halt(self, now: float, step: int | None, *, shared: bool) -> Halt | None:
        """Whether a peer at `step` must end now. The step is `shared` if the peer averages weights."""
        last_step = self.last_step
        plan = self.planned_stop
        arrived = shared and step is not None and last_step is not None and step >= last_step
        if stop := self.stop:
            on_its_way = shared and step is not None and stop.at_step is not None and step < stop.at_step
            if on_its_way and not arrived and not self.out_of_time(now) and now < stop.issued_at + TIME_TO_REACH_STEP:
                return None
            return Halt(stop.cause, stop.reason, shared=True)
        if plan is not None and step is not None and step >= (plan.at_step or 0):
            return Halt("organiser", plan.reason, shared=True)
        if arrived:
            return Halt("target", f"reached step {last_step}", shared=True)
        if self.out_of_time(now):
            return Halt("timeout", TIME_LIMIT_REASON, shared=True)
        return None

    def time_for_final_sync(self, now: float) -> float:
        """How long peers may take to agree on their last weights: half of `pre_terminate_time` is kept for saving."""
        if self.spec is None or self.spec.deadline is None:
            return float("inf")
        return self.spec.deadline - self.spec.pre_terminate_time / 2 - now
