"""The calls by which a sparse run's coordinator and its peers fill a step."""

from typing import Annotated, Literal

from pydantic import Field

from swarmpulse.schemas.base import Count, Digest, Label, Message, PeerId, Positive, Rate, Timestamp, Token
from swarmpulse.schemas.calls import Request
from swarmpulse.schemas.chain import MAX_SPANS, Spans

MAX_HELD_SPANS = 4 * MAX_SPANS  # an update on its way, the next one, and what is ready

CoordinatorMode = Literal["leading", "paused", "closing", "standing_by", "final"]
"""While `closing`, the run has ended, and what peers hold goes into a last step. With `final`, that is the head."""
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
    """It rises whenever the head, the mode, `full` or `call` changes."""
    head: Head
    mode: CoordinatorMode
    full: bool = False
    """The samples that have been called for are enough for the step."""
    call: Count = 0
    """When it rises, each peer sends what it has."""
    missing: Count = 0
    """The samples that nobody has promised yet."""
    interval: Rate = 0.0
    """How often to report progress, in seconds."""
    mirrors: Annotated[list[PeerId], Field(max_length=4)] = []
    room: Count | None = None
    """For a newcomer: how many samples to compute before it waits for a call. With 0, it answers none."""
    left_out: Label | None = None
    """Why the caller's updates go into no step. It is never called, and sends one now and then to be checked."""
    anyone_works: bool = True


class RoundPoll(Request):
    """Asks for the `RoundState`. With `seen`, the answer waits a few seconds for a newer version."""

    seen: tuple[Token, Count] | None = None
    signer: PeerId | None = None
    working: bool = False
    pending: Count | None = None
    """The samples that the caller has computed and not sent."""
    has_work: bool = False
    """It has samples that have had no verdict."""
    finished: bool = False
    """Its data has run out, and it waits for a step with its work."""
    holds: Digest | None = None
    """From another coordinator: the head that it has on disk."""


class UploadPart(Request):
    """It is followed by a newline and the bytes at `offset` of an update."""

    upload: Token
    size: Positive
    offset: Count


class UploadState(Message):
    """A coordinator's answer to an `UploadPart`."""

    received: Count
    """Where the next part must begin."""
    verdict: Label | None = None
    """`accepted`, or the reason for refusing. It comes once the whole update has been judged."""
    counted: Count = 0
    """The samples that have been taken. If some have not, `verdict` names the cause."""


class DealRequest(Request):
    """Asks for sequences, and renews the caller's claim to those that it has."""

    holding: Annotated[Spans, Field(max_length=MAX_HELD_SPANS)]
    """What it has been dealt and not yet had a verdict on. The rest of its assignment is dealt again."""
    wanted: Count


class Deal(Message):
    """A coordinator's answer to a `DealRequest`."""

    assigned: Spans
    """All that is the caller's now."""
