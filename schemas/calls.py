"""The calls that swarmpulse nodes answer beside the DHT's own. Their version is part of their names."""

from typing import Annotated

from pydantic import Field

from swarmpulse.schemas.base import Label, Message, PeerId, RunId, Timestamp, Token

HELLO = "swarmpulse/1/hello"
WATCH = "swarmpulse/1/watch"
DIAL_BACK = "swarmpulse/1/dial-back"
STANDING = "swarmpulse/1/standing"
MAX_OFFERS = 16


class Offer(Message):
    """A run that a node follows. A peer that obeys nobody names no owner."""

    run_id: RunId
    owner: PeerId | None = None


class Hello(Message):
    offers: Annotated[list[Offer], Field(max_length=MAX_OFFERS)] = []
    address: Annotated[str, Field(max_length=512)] | None = None
    version: Label | None = None
    time: Timestamp | None = None


class DialBack(Message):
    """Asks to be sent `token` over a new TCP connection to `port`, at the address that this call came from."""

    port: Annotated[int, Field(ge=1, le=65535)]
    token: Token


class Dialled(Message):
    host: Annotated[str, Field(pattern=r"^[0-9a-fA-F.:]{2,45}$")] | None = None


class Whose(Message):
    """Asks a coordinator for this peer's signed `Standing`."""

    peer_id: PeerId


class Watch(Message):
    """Asks for the records under these keys that expire later than the caller's copies, as soon as there are any."""

    known: Annotated[list[tuple[bytes, Timestamp]], Field(max_length=32)]


class News(Message):
    records: Annotated[list[tuple[bytes, bytes]], Field(max_length=32)] = []
    """Pairs of key and signed record."""
