"""What a run's coordinators tell its peers to do."""

import hashlib
from typing import Annotated, Literal

from pydantic import Field, OnErrorOmit

from swarmpulse.schemas.base import Count, Message, PeerId, Positive, Sentence, Timestamp, Token

Action = Literal["stop", "stop_at", "pause", "resume", "checkpoint", "extend"]
Cause = Literal["target", "organiser", "timeout", "stalled", "diverged"]


class Decision(Message):
    """One order of a coordinator to all peers."""

    instance: Token
    revision: Positive
    """The revision of the spec under which the decision was taken."""
    term: Count = 0
    """That spec's term. A stop ends only its own term."""
    number: Positive
    signer: PeerId
    action: Action
    cause: Cause
    reason: Sentence
    issued_at: Timestamp
    at_step: Count | None = None
    """For `stop_at`, the last step. For `stop`, the step that peers who average weights still reach, if any."""

    @property
    def mark(self) -> str:
        """An ID for peers' reports. `number` is not unique: coordinators out of contact can use the same one."""
        return hashlib.sha256(f"{self.signer} {self.number} {self.issued_at!r}".encode()).hexdigest()[:16]

    @property
    def deed(self) -> str:
        return f"stop at step {self.at_step}" if self.action == "stop_at" else self.action


class Decisions(Message):
    """All decisions in force, so a peer that missed some needs only the newest record. Invalid ones are skipped."""

    in_force: Annotated[list[OnErrorOmit[Decision]], Field(max_length=16)]
