"""What a run's owner tells its peers to do."""

from typing import Literal

from swarmpulse.schemas.base import Count, Message, Positive, Sentence, Timestamp, Token

Action = Literal["stop", "pause", "resume"]
Cause = Literal["target", "organiser", "timeout", "stalled", "diverged"]


class Decision(Message):
    instance: Token
    revision: Positive
    """The revision of the spec under which it was taken."""
    number: Positive
    action: Action
    cause: Cause
    reason: Sentence
    issued_at: Timestamp
    at_step: Count | None = None
    """Peers that average weights train up to this global step. None stops them at once."""
