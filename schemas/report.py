"""What a peer says about itself."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from swarmpulse.schemas.admission import Pass, VolunteerProof
from swarmpulse.schemas.base import (
    Count,
    Digest,
    Label,
    Message,
    Number,
    PeerId,
    Period,
    Rate,
    Sentence,
    Share,
    Timestamp,
    Token,
)
from swarmpulse.schemas.decision import Cause
from swarmpulse.schemas.work import Work

PeerState = Literal["syncing", "training", "paused", "stopping", "left"]

# Why a peer's training ended: the cause of the run's stop, or a reason of the peer's own.
Ending = Cause | Literal["finished", "already_ended", "interrupted", "terminated", "disconnected", "shut_out", "failed"]
RUN_PAUSED = "the run is paused"

Activity = Literal["computing", "waiting", "transferring", "resting"]
Connection = Literal["direct", "relayed", "client"]

MAX_USER_METRICS = 32

MetricName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_./-]{1,32}$")]
UserMetrics = Annotated[dict[MetricName, Number], Field(max_length=MAX_USER_METRICS)]


def perplexity_of(loss: float) -> float | None:
    """`exp(loss)`, or None where that would overflow."""
    return math.exp(loss) if loss < 700 else None


class LocalMetrics(Message):
    """The five fields of hivemind's examples, with their meaning. They cover the batches since the last report."""

    step: Count
    samples_per_second: Rate
    samples_accumulated: Count
    loss: Number
    """The sum of the losses of `mini_steps` batches, not their mean."""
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
    """The mean loss of a peer's last evaluation."""

    step: Count
    loss: Number
    samples: Count = 0


class Sketch(Message):
    """A few random projections of the weights after a global step. Weights that are close give close values."""

    step: Count
    norm: Rate
    values: tuple[Number, Number, Number, Number]


class CopyOffer(Message):
    """A departing peer's offer to serve the `ModelCopy` with this digest, even if the peer is a client."""

    node: PeerId
    digest: Digest
    step: Count


class Rewind(Message):
    """A peer's notice that it could not get the weights of the run's current step."""

    run_step: Count
    from_step: Count | None = None
    """The step that the peer trains from instead. None if it does not train."""


class Averaging(Message):
    """The part of a report that only peers which share weights send."""

    contact: PeerId | None = None
    """The node from which the peer's weights can be downloaded. A client has none."""
    parameters: Count = 0
    learning_rate: Number | None = None
    """In all-reduce, the learning rate of the optimizer's first parameter group, before any schedule."""
    failed_rounds: Count = 0
    failing: bool = False
    """Whether the last round failed."""
    sketches: Annotated[list[Sketch], Field(max_length=4)] = []
    final: Token | None = None
    """The exact fingerprint of the peer's final weights."""
    offer: CopyOffer | None = None
    rewind: Rewind | None = None
    apart: bool = False
    """Whether the peer stays out of the averaging under the plain run ID, as with `RunSpec.apart` or sparse rounds."""


class Usage(Message):
    """How the training thread has recently split its time, and the peer's present memory use and GPU temperature."""

    activity: Activity | None = None
    computing: Share | None = None
    waiting: Share | None = None
    transferring: Share | None = None
    """The share spent waiting for the peer's own transfers. Transfers that overlap with computing do not count."""
    resting: Share | None = None
    memory_bytes: Count | None = None
    gpu_memory_bytes: Count | None = None
    gpu_temperature: Annotated[float, Field(ge=-100, le=1000)] | None = None


class Report(Message):
    """One heartbeat. Its counters run from the start of the launch, so only the newest report matters."""

    launch: Token
    sequence: Count
    sent_at: Timestamp
    started_at: Timestamp | None = None
    period: Period
    state: PeerState
    pause_reason: Label | None = None
    rested: bool = False
    """Whether the peer has paused for a reason of its own, and not trained since."""
    instance: Token | None = None
    """The `RunSpec.instance` that the peer follows, if it has a spec."""
    name: Label | None = None
    device: Label | None = None
    admission: Pass | None = None
    averaging: Averaging | None = None
    stock_id: PeerId | None = None
    """The ID that signs this peer's records in hivemind's stock formats, so that they do not count as a second peer."""
    metrics: LocalMetrics | None = None
    samples_total: Count = 0
    tokens_total: Count | None = None
    work: Work | None = None
    steps_per_second: Rate | None = None
    tokens_per_second: Rate | None = None
    busy_share: Share | None = None
    bytes_sent: Count | None = None
    bytes_received: Count | None = None
    evaluation: Evaluation | None = None
    user_metrics: Annotated[dict[MetricName, Number], Field(max_length=MAX_USER_METRICS)] | None = None
    usage: Usage | None = None
    version: Label | None = None
    connection: Connection | None = None
    volunteer: VolunteerProof | None = None
    obeyed: Count = 0
    """The number of the last decision that the peer obeyed."""
    follows: Token | None = None
    """The `mark` of the decision that the peer follows. Numbers can repeat when coordinators are out of contact."""
    saved: Count = 0
    """The number of the last checkpoint decision that the peer has carried out."""
    ending: Ending | None = None
    failure: Sentence | None = None
    """The error, if the peer ended because of one."""
