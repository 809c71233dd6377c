"""What a coordinator keeps about each peer, and shares with the run's other coordinators."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field, OnErrorOmit, TypeAdapter, with_config

from swarmpulse.schemas.base import STRICT, Count, Message, Number, PeerId, Rate, Timestamp, Token
from swarmpulse.schemas.calls import Request
from swarmpulse.schemas.decision import Decision
from swarmpulse.schemas.report import Report

LOSSES_KEPT = 6
PAGE_SIZE = 500  # so many of the largest reports fit in one reply


@with_config(STRICT)
@dataclass(slots=True)
class Launch:
    """The newest report from one start of a peer's process, and what the earlier ones showed.

    Rates are (samples, tokens) per second. One is built for every report, so only deserialising validates it.
    """

    peer_id: PeerId
    report: Report
    heard_at: Timestamp
    advanced_at: Timestamp | None = None
    """When the peer's counters last rose, by its own clock."""
    claimed_rates: tuple[Rate, Rate] = (0.0, 0.0)
    """The highest rates that the peer has reported."""
    seen_rates: tuple[Rate, Rate] = (0.0, 0.0)
    """The highest rates observed in the rise of its counters."""
    went_back: bool = False
    rested: bool = False
    """Whether the peer has paused itself or slept and not trained since, so that its step and loss are stale."""
    losses: Annotated[tuple[Number, ...], Field(max_length=LOSSES_KEPT)] = ()
    """The mean losses of the last few reports that brought new work."""


LAUNCH: TypeAdapter[Launch] = TypeAdapter(Launch)


class Bookmark(Request):
    """Asks a coordinator for the launches and decisions after these row numbers."""

    epoch: Token | None = None
    """Drawn at each start of that coordinator. The row numbers are valid only within the same epoch."""
    launches: Count = 0
    decisions: Count = 0


class Page(Message):
    """A part of one coordinator's ledger and decisions, for another to merge."""

    bookmark: Bookmark
    launches: Annotated[list[OnErrorOmit[Launch]], Field(max_length=PAGE_SIZE)] = []
    decisions: Annotated[list[OnErrorOmit[Decision]], Field(max_length=PAGE_SIZE)] = []
    deciding: bool = False
    """Whether the sender is able to take decisions, so that no standby need take over."""
