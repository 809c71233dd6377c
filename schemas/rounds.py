"""The calls by which a sparse run's coordinator and its peers fill a step."""

from typing import Annotated, Literal

from pydantic import Field

from swarmpulse.schemas.base import Count, Digest, Label, Message, PeerId, Positive, Rate, Timestamp, Token
from swarmpulse.schemas.calls import Request
from swarmpulse.schemas.chain import MAX_SPANS, Spans

MAX_HELD_SPANS = 4 * MAX_SPANS  # covers the update in flight, the next one, and the sequences not yet used

CoordinatorMode = Literal["leading", "paused", "closing", "standing_by", "final"]
"""`closing`: the run has ended, and peers' remaining work goes into a last step. `final`: that step is the head."""
TAKES_UPDATES = ("leading", "paused", "closing")


class Head(Message):
    """The newest step that a coordinator holds."""

    digest: Digest
    step: Count
    closed_at: Timestamp
    snapshot: Digest
    snapshot_step: Count
    rollback: Count = 0


class RoundState(Message):
    """A coordinator's answer to a `RoundPoll`."""

    session: Token
    version: Count
    """A counter that rises whenever the head, the mode, `full` or `call` changes."""
    head: Head
    mode: CoordinatorMode
    full: bool = False
    """Whether the samples that peers have promised or are sending are enough for the step."""
    call: Count = 0
    """A counter of calls for updates. When it rises, each peer sends the gradients that it has."""
    missing: Count = 0
    """How many samples the step lacks beyond those that peers have promised."""
    interval: Rate = 0.0
    """How often to report progress, in seconds."""
    mirrors: Annotated[list[PeerId], Field(max_length=4)] = []
    room: Count | None = None
    """For a newcomer: how many samples to compute before it waits for a call. With 0, it answers no call."""
    left_out: Label | None = None
    """Why the caller's updates are excluded. It is never called, but sends an update now and then to be checked."""
    anyone_works: bool = True
    taken: Count = 0
    """The caller's samples in the open step and all earlier ones."""


class RoundPoll(Request):
    """Asks for the `RoundState`. With `seen`, the answer waits a few seconds for a newer version."""

    seen: tuple[Token, Count] | None = None
    signer: PeerId | None = None
    working: bool = False
    pending: Count | None = None
    """The samples that the caller has computed and not sent."""
    has_work: bool = False
    """Whether the caller has samples that have had no verdict yet."""
    finished: bool = False
    """Whether the caller's data has run out, so that it only waits for a step that includes its work."""
    holds: Digest | None = None
    """If the caller is another coordinator: the head that it has on disk."""


class UploadPart(Request):
    """The header of one part of an update. A newline follows it, and then the update's bytes from `offset`."""

    upload: Token
    size: Positive
    offset: Count
    session: Token | None = None
    """The start of the coordinator for which the update is signed."""


class UploadState(Message):
    """A coordinator's answer to an `UploadPart`."""

    received: Count
    """Where the next part must begin."""
    verdict: Label | None = None
    """`accepted`, or the reason for refusing. It comes once the whole update has been judged."""
    counted: Count = 0
    """How many of the update's samples were accepted. If not all were, `verdict` names the cause."""


class DealRequest(Request):
    """Asks to be dealt `wanted` more sequences, and renews the caller's claim to those that it holds."""

    holding: Annotated[Spans, Field(max_length=MAX_HELD_SPANS)]
    """The caller's dealt sequences that have had no verdict yet. The rest of its assignment is dealt again."""
    wanted: Count


class Deal(Message):
    """A coordinator's answer to a `DealRequest`."""

    assigned: Spans
    """All the sequences that are now assigned to the caller."""
