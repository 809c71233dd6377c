"""The two calls that swarmpulse nodes answer beside the DHT's own. Their version is part of their names."""

from typing import Annotated

from pydantic import Field

from swarmpulse.schemas.base import Message, PeerId, RunId, Timestamp

HELLO = "swarmpulse/1/hello"
WATCH = "swarmpulse/1/watch"
MAX_OFFERS = 16


class Offer(Message):
    """A run that a node follows. A peer that obeys nobody names no owner."""

    run_id: RunId
    owner: PeerId | None = None


class Hello(Message):
    offers: Annotated[list[Offer], Field(max_length=MAX_OFFERS)] = []
    address: Annotated[str, Field(max_length=512)] | None = None


class Watch(Message):
    """Asks for the records under these keys that expire later than the caller's copies, as soon as there are any."""

    known: Annotated[list[tuple[bytes, Timestamp]], Field(max_length=32)]


class News(Message):
    records: Annotated[list[tuple[bytes, bytes]], Field(max_length=32)] = []
    """Pairs of key and signed record."""
