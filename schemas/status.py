"""The state of a run, as `swarmpulse status --json` prints it. What is unknown is None, never 0."""

from dataclasses import dataclass, field
from typing import Literal

from pydantic import with_config

from swarmpulse.schemas.base import STRICT, Label, Message, PeerId, RunId, Sentence, Token
from swarmpulse.schemas.report import Activity, Connection, CopyOffer, Ending, MetricName, PeerState

RunState = Literal["running", "paused", "stopped", "timed_out"]


@with_config(STRICT)
@dataclass(slots=True, kw_only=True)
class PeerStatus:
    """One peer's row in a `RunStatus`. A plain dataclass, for speed. Do not mutate it: statuses share rows."""

    id: PeerId
    name: Label | None = None
    state: PeerState | Literal["lost"]
    pause_reason: Label | None = None
    ending: Ending | None = None
    device: Label | None = None
    step: int | None = None
    loss: float | None = None
    samples_per_second: float | None = None
    samples_total: int = 0
    tokens_total: int | None = None
    last_report_at: float | None = None
    invited_as: Label | None = None
    failed_rounds: int | None = None
    obeyed: int = 0
    saved: int = 0
    flags: list[Label] = field(default_factory=list)
    # New fields go last, because these are also the columns of an export.
    samples_accepted: int | None = None
    busy_share: float | None = None
    bytes_sent: int | None = None
    bytes_received: int | None = None
    rested: bool = False
    """Whether the step and loss are stale: from before the peer paused itself or slept."""
    follows: Token | None = None
    user_metrics: dict[MetricName, float] | None = None
    activity: Activity | None = None
    computing_share: float | None = None
    waiting_share: float | None = None
    transferring_share: float | None = None
    resting_share: float | None = None
    memory_bytes: int | None = None
    gpu_memory_bytes: int | None = None
    gpu_temperature: float | None = None
    version: Label | None = None
    connection: Connection | None = None
    failure: Sentence | None = None
    volunteer: PeerId | None = None
    """The volunteer's ID. Peers that share one have proved that they belong to the same person."""
    samples_delivered: int | None = None
    """The samples that, by the peer's own account, a coordinator or an all-reduce step has taken."""
    samples_pending: int | None = None
    samples_dropped: dict[Label, int] | None = None

    @property
    def label(self) -> str:
        return self.name or f"...{self.id[-8:]}"

    @property
    def credit(self) -> int:
        """The peer's samples that went into the model or, where that is not known, the samples that it has reported."""
        return self.samples_total if self.samples_accepted is None else self.samples_accepted


class HeldOut(Message):
    """The coordinator's own evaluations: the last, and the best."""

    step: int
    loss: float
    best_step: int
    best_loss: float
    since_best: int = 0

    def followed_by(self, step: int, loss: float) -> "HeldOut":
        if loss < self.best_loss:
            return HeldOut(step=step, loss=loss, best_step=step, best_loss=loss)
        return self.model_copy(update={"step": step, "loss": loss, "since_best": self.since_best + 1})


class OpenRound(Message):
    """What the open step of a sparse run lacks."""

    missing: int = 0
    """The samples that nobody has computed yet."""
    awaited: list[PeerId] = []
    """The first few peers whose updates have been called for and have not come."""
    awaited_count: int = 0
    lacks_data: bool = False
    """Whether every shard of the run's data is damaged."""


class RunStatus(Message):
    """A run's figures at one moment, and each peer's."""

    run_id: RunId
    state: RunState = "running"
    reason: Sentence | None = None
    step: int | None = None
    model_step: int | None = None
    """The step of the shared weights. Peers that report without sharing weights do not affect it."""
    loss: float | None = None
    eval_loss: float | None = None
    eval_perplexity: float | None = None
    held_out: HeldOut | None = None
    passes: float | None = None
    """Passes over the data that the coordinator deals, counting only what has gone into steps."""
    user_metrics: dict[MetricName, float] = {}
    steps_per_second: float | None = None
    samples_per_second: float | None = None
    tokens_per_second: float | None = None
    samples_total: int = 0
    tokens_total: int | None = None
    samples_accepted: int | None = None
    """The samples in a sparse run's steps."""
    tokens_accepted: int | None = None
    """Estimated from `samples_accepted`, and from the tokens per sample that each peer reports."""
    samples_pending: int | None = None
    """The samples that are computed but in no closed step yet: still with their peers, or in the open step."""
    samples_dropped: dict[Label, int] = {}
    """The samples that went into no step, by cause (see `DROP_CAUSES`)."""
    totals_estimated: bool = False
    progress: float | None = None
    eta_seconds: float | None = None
    eta_range: tuple[float, float] | None = None
    expected_rates: dict[Label, float] = {}
    """The forecast rate on which the ETA rests, keyed by the rate's field name, such as `steps_per_second`."""
    open_round: OpenRound | None = None
    bottleneck: str | None = None
    """One sentence: what the step waits for, and what limits the run."""
    alerts: list[Sentence] = []
    """The alerts that are firing now."""
    warnings: list[Sentence] = []
    """What the coordinator has found wrong with the run's files or its peers' updates."""
    deadline: float | None = None
    stop_at_step: int | None = None
    active_peers: int = 0
    flagged: dict[Label, int] = {}
    """How many peers have each flag."""
    banned: int = 0
    complete: bool = True
    rejected: dict[Label, int] = {}
    coordinator_alive: bool = True
    duplicate_coordinator: bool = False
    """Whether a second coordinator is running with the same key."""
    updated_at: float
    peers: list[PeerStatus] = []

    @property
    def credit(self) -> int:
        """The samples that count towards `max_samples`, and the total from which peers' shares are computed."""
        return self.samples_total if self.samples_accepted is None else self.samples_accepted

    @property
    def token_credit(self) -> int | None:
        return self.tokens_total if self.samples_accepted is None else self.tokens_accepted


class Standing(Message):
    """The run and one peer's part in it, as the coordinator has them. `rank` is None for an unknown peer."""

    peer_id: PeerId
    sent_at: float
    samples_total: int | None = None
    samples_accepted: int | None = None
    """The peer's samples in a sparse run's steps. There, `share` and `rank` are based on them."""
    share: float | None = None
    rank: int | None = None
    contributors: int
    active_peers: int
    step: int | None = None
    loss: float | None = None
    progress: float | None = None
    eta_seconds: float | None = None
    flags: list[Label] = []
    wants_weights: bool = False
    """Whether the coordinator has yet to download the run's final weights."""
    model_step: int | None = None
    holders: int = 0
    """How many other peers of an all-reduce run are training and can send their weights."""
    other_trainers: int = 0
    """How many other peers of an all-reduce run are training, whether or not they can send their weights."""
    seen_stopping: bool = False
    """Whether the coordinator knows that this peer is about to leave."""
    offer_settled: bool = False
    """Whether the coordinator has downloaded the copy of the model that this peer offers, or has declined it."""
    kept_copy: CopyOffer | None = None
    machines: int = 1
    """How many machines this peer's volunteer has. `share` and `rank` are for all of them together."""


class Summary(Message):
    """The coordinator's signed status for observers. Its size is bounded: it lists the largest contributors only."""

    instance: Token
    launch: Token | None = None
    """Drawn at each start of the coordinator."""
    status: RunStatus
