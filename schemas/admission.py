"""The proofs that a node shows: that it was invited, and which volunteer it belongs to."""

from typing import Annotated

from pydantic import Field

from swarmpulse.schemas.base import Label, Message, SignerId, Timestamp

_Signature = Annotated[bytes, Field(min_length=64, max_length=64)]


class Grant(Message):
    """The public half of an invitation. The owner's signature also covers the run."""

    key: Annotated[bytes, Field(min_length=32, max_length=32)]
    name: Label
    expires_at: Timestamp | None = None
    observer: bool = False
    signature: _Signature

    @property
    def id(self) -> str:
        return self.key[:8].hex()


class Pass(Message):
    """Proof of an invitation: its grant, and its key's signature over one peer ID. Useless to others, so no secret."""

    grant: Grant
    binding: _Signature


class VolunteerProof(Message):
    """Proof that a peer is a volunteer's: its peer ID, signed with the key that all of that person's machines hold."""

    id: SignerId
    signature: _Signature
