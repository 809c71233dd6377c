"""What a coordinator keeps about a run's past."""

from typing import Literal, NamedTuple

from swarmpulse.schemas.base import Message

EventKind = Literal["decision", "revision", "coordinator", "joined", "left", "lost", "flagged", "stalled", "model"]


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


class Event(Message):
    time: float
    kind: EventKind
    text: str
    action: str | None = None
    """For a decision."""
    signer: str | None = None
