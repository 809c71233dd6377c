"""What a peer says about itself."""

from typing import Literal

from swarmpulse.schemas.base import Count, Label, Message, Number, Period, Rate, Timestamp, Token
from swarmpulse.schemas.decision import Cause

PeerState = Literal["syncing", "training", "paused", "stopping", "left"]

# Why a peer's training ended: the cause of a stop, or something of its own.
Ending = Cause | Literal["finished", "already_ended", "interrupted", "terminated", "disconnected", "failed"]


class LocalMetrics(Message):
    """The five fields of hivemind's examples, with their meaning. They cover the batches since the last report."""

    step: Count
    samples_per_second: Rate
    samples_accumulated: Count
    loss: Number
    """The sum over `mini_steps`, not the mean."""
    mini_steps: Count

    @property
    def mean_loss(self) -> float | None:
        return self.loss / self.mini_steps if self.mini_steps else None


class Report(Message):
    """One heartbeat. Its counters run from the start of the launch, so only the newest report matters."""

    launch: Token
    sequence: Count
    sent_at: Timestamp
    period: Period
    state: PeerState
    instance: Token | None = None
    """The `RunSpec.instance` that the peer follows, if it has a spec."""
    name: Label | None = None
    device: Label | None = None
    averaging: bool = False
    metrics: LocalMetrics | None = None
    samples_total: Count = 0
    tokens_total: Count | None = None
    steps_per_second: Rate | None = None
    tokens_per_second: Rate | None = None
    obeyed: Count = 0
    """The number of the last decision that the peer obeyed."""
    ending: Ending | None = None
