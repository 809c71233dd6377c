"""The state of a run, as `swarmpulse status --json` prints it. What is unknown is None, never 0."""

from dataclasses import dataclass, field
from typing import Literal

from pydantic import with_config

from swarmpulse.schemas.base import STRICT, Label, Message, PeerId, RunId, Sentence, Token
from swarmpulse.schemas.report import Ending, MetricName, PeerState

RunState = Literal["running", "paused", "stopped", "timed_out"]


@with_config(STRICT)
@dataclass(slots=True, kw_only=True)
class PeerStatus:
    """There is one for every peer in every status, so it is a plain dataclass. Do not change it: statuses share it."""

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

    @property
    def label(self) -> str:
        return self.name or f"...{self.id[-8:]}"


class RunStatus(Message):
    run_id: RunId
    state: RunState = "running"
    reason: Sentence | None = None
    step: int | None = None
    loss: float | None = None
    eval_loss: float | None = None
    eval_perplexity: float | None = None
    user_metrics: dict[MetricName, float] = {}
    steps_per_second: float | None = None
    samples_per_second: float | None = None
    tokens_per_second: float | None = None
    samples_total: int = 0
    tokens_total: int | None = None
    totals_estimated: bool = False
    progress: float | None = None
    eta_seconds: float | None = None
    eta_range: tuple[float, float] | None = None
    deadline: float | None = None
    stop_at_step: int | None = None
    active_peers: int = 0
    flagged: dict[Label, int] = {}
    """How many peers have each flag."""
    banned: int = 0
    complete: bool = True
    rejected: dict[Label, int] = {}
    coordinator_alive: bool = True
    updated_at: float
    peers: list[PeerStatus] = []


class Standing(Message):
    """The run and one peer's part in it, as the coordinator has them. `rank` is None for an unknown peer."""

    peer_id: PeerId
    sent_at: float
    samples_total: int | None = None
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
    """The coordinator has yet to download the run's final weights."""


class Summary(Message):
    """The coordinator's signed status for observers. Its size is bounded: it lists the largest contributors only."""

    instance: Token
    status: RunStatus
