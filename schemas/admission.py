"""How a node shows that it was invited, and whose it is."""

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
    """A grant, and its key's signature over one peer ID. It is of no use to any other peer, so it is no secret."""

    grant: Grant
    binding: _Signature


class VolunteerProof(Message):
    """The signature, over one peer ID, of a key that all of a person's machines hold."""

    id: SignerId
    signature: _Signature
