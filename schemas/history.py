"""What a coordinator keeps about a run's past."""

from typing import Literal, NamedTuple

from swarmpulse.schemas.base import Message

EventKind = Literal[
    "decision", "revision", "coordinator", "joined", "left", "lost", "failed", "flagged", "stalled", "model", "alert"
]


class Point(NamedTuple):
    """The run's figures at one moment. It is a row of the database, and there are many, so it is a plain tuple."""

    time: float
    step: int | None
    loss: float | None
    eval_loss: float | None
    samples_per_second: float | None
    tokens_per_second: float | None
    active_peers: int
    samples_total: int
    tokens_total: int | None


class StepEntry(NamedTuple):
    """One step of a sparse run's chain. `document` is the signed `Step`, which names the hash of `credit`."""

    step: int
    digest: str
    document: bytes
    credit: bytes


class MetricPoint(NamedTuple):
    """A new value of a custom metric. A `value` of None means that nobody reports the metric any more."""

    time: float
    step: int | None
    name: str
    value: float | None


class PeerPoint(NamedTuple):
    """One peer's figures at one moment."""

    time: float
    step: int | None
    loss: float | None
    samples_per_second: float | None
    samples: int
    computing_share: float | None
    gpu_temperature: float | None


class Outage(NamedTuple):
    """A span of time in which the coordinator recorded nothing."""

    start: float
    end: float


class RollbackPoint(NamedTuple):
    """A rollback, at the moment that it showed in the figures."""

    time: float
    step: int
    revision: int


class Event(Message):
    """Something that happened in a run, as its timeline shows it."""

    time: float
    kind: EventKind
    text: str
    action: str | None = None
    """The decision's action, if the event is a decision."""
    signer: str | None = None
