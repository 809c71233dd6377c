"""What the owner has ordered, and what that means for a peer.

- A higher revision of the spec replaces a lower one, and a higher decision number a lower one: replays change nothing.
- A stop is final. Only a later stop can take its place.
- The deadline holds without any decision, and so does `max_steps` for peers that share one global step.
"""

from dataclasses import dataclass, replace
from typing import Self

from swarmpulse.schemas.decision import Decision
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
    """All peers are ending, so those that average should agree on their last weights."""


@dataclass(frozen=True, slots=True)
class Orders:
    spec: RunSpec | None = None
    decision: Decision | None = None

    def with_spec(self, spec: RunSpec) -> Self:
        """A spec of another instance is another run: whoever has joined this one stays in it."""
        if self.spec is None or (spec.instance == self.spec.instance and spec.revision > self.spec.revision):
            return replace(self, spec=spec)
        return self

    def with_decision(self, decision: Decision) -> Self:
        if self.spec is None or decision.instance != self.spec.instance:
            return self
        if self.decision is not None and decision.number <= self.decision.number:
            return self
        if self.stop is not None and decision.action != "stop":
            return self
        return replace(self, decision=decision)

    @property
    def stop(self) -> Decision | None:
        return self.decision if self.decision is not None and self.decision.action == "stop" else None

    @property
    def paused(self) -> bool:
        return self.decision is not None and self.decision.action == "pause"

    def out_of_time(self, now: float) -> bool:
        stop_time = self.spec.stop_time if self.spec else None
        return stop_time is not None and now >= stop_time

    def run_state(self, now: float) -> tuple[RunState, str | None]:
        if stop := self.stop:
            return "timed_out" if stop.cause == "timeout" else "stopped", stop.reason
        if self.out_of_time(now):
            return "timed_out", TIME_LIMIT_REASON
        if self.decision is not None and self.paused:
            return "paused", self.decision.reason
        return "running", None

    def halt(self, now: float, shared_step: int | None) -> Halt | None:
        """Whether a peer must end now. `shared_step` is its global step if it averages weights, else None."""
        max_steps = self.spec.max_steps if self.spec else None
        at_target = shared_step is not None and max_steps is not None and shared_step >= max_steps
        if stop := self.stop:
            on_its_way = shared_step is not None and stop.at_step is not None and shared_step < stop.at_step
            if on_its_way and not at_target and not self.out_of_time(now) and now < stop.issued_at + TIME_TO_REACH_STEP:
                return None
            return Halt(stop.cause, stop.reason, shared=True)
        if at_target:
            return Halt("target", f"reached step {max_steps}", shared=True)
        if self.out_of_time(now):
            return Halt("timeout", TIME_LIMIT_REASON, shared=True)
        return None

    def time_to_settle(self, now: float) -> float:
        """How long peers may take to agree on their last weights: half of `pre_terminate_time` is kept for saving."""
        if self.spec is None or self.spec.deadline is None:
            return float("inf")
        return self.spec.deadline - self.spec.pre_terminate_time / 2 - now
