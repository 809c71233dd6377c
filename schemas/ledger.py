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

    The pairs are for samples and for tokens. Every report makes one, so it is validated only when it is read in.
    """

    peer_id: PeerId
    report: Report
    heard_at: Timestamp
    advanced_at: Timestamp | None = None
    """When its counters last rose, by its own clock."""
    claimed_rates: tuple[Rate, Rate] = (0.0, 0.0)
    """The highest that it has reported."""
    seen_rates: tuple[Rate, Rate] = (0.0, 0.0)
    """The steepest rise of its counters."""
    went_back: bool = False
    rested: bool = False
    """It has rested or slept by itself and not trained since, so its step and loss are those of an earlier time."""
    losses: Annotated[tuple[Number, ...], Field(max_length=LOSSES_KEPT)] = ()
    """Those of its last few reports that brought new work."""


LAUNCH: TypeAdapter[Launch] = TypeAdapter(Launch)


class Bookmark(Request):
    """Asks a coordinator for the rows that follow these."""

    epoch: Token | None = None
    """Drawn at each start of that coordinator. With another one, the numbers mean nothing."""
    launches: Count = 0
    decisions: Count = 0


class Page(Message):
    """A part of one coordinator's ledger and decisions, for another to merge."""

    bookmark: Bookmark
    launches: Annotated[list[OnErrorOmit[Launch]], Field(max_length=PAGE_SIZE)] = []
    decisions: Annotated[list[OnErrorOmit[Decision]], Field(max_length=PAGE_SIZE)] = []
    deciding: bool = False
    """Whether the sender is up to its job, so that no standby need take over."""
