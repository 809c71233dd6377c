"""The RPCs that swarmpulse nodes answer beside the DHT's own. Their names include the protocol's version."""

import math
from typing import Annotated, Literal

from pydantic import Field

from swarmpulse.schemas.admission import Pass
from swarmpulse.schemas.base import Count, Digest, Label, Message, PeerId, RunId, Timestamp, Token

PROTOCOL = 3
HELLO = "swarmpulse/1/hello"  # every release answers it, so that either side can say who must upgrade
WATCH = f"swarmpulse/{PROTOCOL}/watch"
DIAL_BACK = f"swarmpulse/{PROTOCOL}/dial-back"
STANDING = f"swarmpulse/{PROTOCOL}/standing"
CHANGES = f"swarmpulse/{PROTOCOL}/changes"
LEDGER = f"swarmpulse/{PROTOCOL}/ledger"
LAYOUT = f"swarmpulse/{PROTOCOL}/layout"
BLOB = f"swarmpulse/{PROTOCOL}/blob"
ROUND = f"swarmpulse/{PROTOCOL}/round"
UPLOAD = f"swarmpulse/{PROTOCOL}/upload"
DEAL = f"swarmpulse/{PROTOCOL}/deal"
STEER = f"swarmpulse/{PROTOCOL}/steer"
MEMBER = f"swarmpulse/{PROTOCOL}/member"
MAX_OFFERS = 16

Refusal = Literal["uninvited", "foreign", "expired", "revoked", "observer"]


class Request(Message):
    """The base of all calls. Each carries the caller's pass, or its proof that it has the run's key."""

    admission: Pass | None = None
    key_proof: Digest | None = None


class Offer(Message):
    """A run that a node follows. `owner` is None if the node obeys no coordinator."""

    run_id: RunId
    owner: PeerId | None = None


class Hello(Message):
    """What a node says about itself and the runs that it knows."""

    protocol: Count = 0
    runs: Annotated[list[Offer], Field(max_length=MAX_OFFERS)] = []
    spec_needed: Annotated[list[Offer], Field(max_length=MAX_OFFERS)] = []
    """The `runs` in which a peer cannot train until it has the spec."""
    offers: list[Offer] = [Offer(run_id="none.this-run-is-newer"), Offer(run_id="none.upgrade-swarmpulse-to-join-it")]
    """Releases before protocol 3 look for runs here. Offered two, they print both names and refuse to join."""
    address: Annotated[str, Field(max_length=512)] | None = None
    version: Label | None = None
    time: Timestamp | None = None
    refusal: Refusal | None = None
    """Why a node of an invite-only run does not admit the caller."""


class DialBack(Request):
    """Asks to be sent `token` over a new TCP connection to `port`, at the address that this call came from."""

    port: Annotated[int, Field(ge=1, le=65535)]
    token: Token


class Dialled(Message):
    """The answer to a `DialBack`: the address that was tried."""

    host: Annotated[str, Field(pattern=r"^[0-9a-fA-F.:]{2,45}$")] | None = None


class StandingRequest(Request):
    """Asks a coordinator for this peer's signed `Standing`."""

    peer_id: PeerId


class Watch(Request):
    """Asks for the records under these keys that expire later than the caller's copies, as soon as there are any."""

    known: Annotated[list[tuple[bytes, Timestamp]], Field(max_length=32)]
    serves: bool = False
    """Whether the caller answers `Watch` calls too."""
    insists: bool = False
    """Whether the caller was already referred to other nodes, and found them full."""


class News(Message):
    """The answer to a `Watch`."""

    records: Annotated[list[tuple[bytes, bytes]], Field(max_length=32)] = []
    """Pairs of key and signed record."""
    ask_instead: Annotated[list[PeerId], Field(max_length=8)] | None = None
    """Set if the node has no room for the caller: some of its own listeners, to watch instead."""


class ChangesRequest(Request):
    """Asks a replica for the reports stored under each key after the given mark, a sequence number of its store."""

    store_id: Token | None = None
    """The store that issued the marks. A replica draws a new ID at each start, which voids older marks."""
    marks: Annotated[list[tuple[bytes, Count]], Field(max_length=32)]
    have: bytes = b""
    """The concatenated digests of reports that the caller already has, so that the reply omits them."""


class Shard(Message):
    """The new reports under one key."""

    key: bytes
    mark: Count
    records: list[bytes]
    more: bool = False
    """Whether more reports follow that did not fit in this reply."""
    full: bool = False
    """Whether the node has recently refused a report under this key for lack of room."""


class Changes(Message):
    """The answer to a `ChangesRequest`. It is large, so it travels as MessagePack."""

    store_id: Token
    shards: Annotated[list[Shard], Field(max_length=32)]


class BlobRequest(Request):
    """Asks for the bytes with this SHA-256. A mirror that lacks them gets them from the coordinator `origin`."""

    digest: Digest
    origin: PeerId


class Layout(Message):
    """The parameters that a peer averages, in the order in which hivemind sends them."""

    shapes: dict[Annotated[str, Field(max_length=512)], Annotated[list[Count], Field(max_length=16)]]
    prefix: Annotated[str, Field(max_length=128)]
    """The RPC namespace of the handler that serves the parameters."""
    of_task: bool = False
    """Whether the model is the one that the spec's task describes."""
    initial: Token | None = None
    """The fingerprint of the peer's starting weights, if it started at step 0."""
    instance: Token | None = None
    """The `RunSpec.instance` of the peer's run."""

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.shapes.values()))
