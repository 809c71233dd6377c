"""What a peer says about itself."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from swarmpulse.schemas.admission import Pass
from swarmpulse.schemas.base import Count, Label, Message, Number, PeerId, Period, Rate, Timestamp, Token
from swarmpulse.schemas.decision import Cause

PeerState = Literal["syncing", "training", "paused", "stopping", "left"]

# Why a peer's training ended: the cause of a stop, or something of its own.
Ending = Cause | Literal["finished", "already_ended", "interrupted", "terminated", "disconnected", "shut_out", "failed"]
RUN_PAUSED = "the run is paused"


MAX_USER_METRICS = 8
MetricName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_./-]{1,32}$")]
UserMetrics = Annotated[dict[MetricName, Number], Field(max_length=MAX_USER_METRICS)]


def perplexity_of(loss: float) -> float | None:
    """None where it would overflow."""
    return math.exp(loss) if loss < 700 else None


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

    # pydantic 1's names, which code written for hivemind's examples calls.

    def dict(self, **options: Any) -> Any:
        return self.model_dump(**options)

    @classmethod
    def parse_obj(cls, obj: Any) -> Self:
        return cls.model_validate(obj)


class Evaluation(Message):
    step: Count
    loss: Number
    samples: Count = 0


class Sketch(Message):
    """A few random projections of the weights after a global step. Weights that are close give close values."""

    step: Count
    norm: Rate
    values: tuple[Number, Number, Number, Number]


class Averaging(Message):
    """What a peer that averages weights adds."""

    contact: PeerId | None = None
    """The node from which its weights can be downloaded. A client has none."""
    parameters: Count = 0
    failed_rounds: Count = 0
    failing: bool = False
    """Whether the last round failed."""
    sketches: Annotated[list[Sketch], Field(max_length=4)] = []
    final: Token | None = None
    """The exact fingerprint of the weights with which it ended."""


class Report(Message):
    """One heartbeat. Its counters run from the start of the launch, so only the newest report matters."""

    launch: Token
    sequence: Count
    sent_at: Timestamp
    started_at: Timestamp | None = None
    period: Period
    state: PeerState
    pause_reason: Label | None = None
    instance: Token | None = None
    """The `RunSpec.instance` that the peer follows, if it has a spec."""
    name: Label | None = None
    device: Label | None = None
    admission: Pass | None = None
    averaging: Averaging | None = None
    stock_id: PeerId | None = None
    """The signer of its records in hivemind's stock formats, which are therefore not another peer."""
    metrics: LocalMetrics | None = None
    samples_total: Count = 0
    tokens_total: Count | None = None
    steps_per_second: Rate | None = None
    tokens_per_second: Rate | None = None
    evaluation: Evaluation | None = None
    user_metrics: UserMetrics | None = None
    obeyed: Count = 0
    """The number of the last decision that the peer obeyed."""
    saved: Count = 0
    """The number of the last request for a checkpoint that it has met."""
    ending: Ending | None = None
