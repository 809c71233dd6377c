"""Invitations, and who gets into an invite-only run.

An invitation is a fresh key and the owner's signature over its public half, the grant. So making one needs no network
and checking one needs no list. Its holder signs its own peer ID with that key, and shows only the resulting pass.
"""

import secrets
import struct
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Self

import base58
from nacl.exceptions import BadSignatureError
from nacl.signing import SigningKey, VerifyKey
from pydantic import TypeAdapter

from swarmpulse.schemas.admission import Grant, Pass
from swarmpulse.schemas.base import RunId
from swarmpulse.schemas.calls import Refusal
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.schemas.text import visible
from swarmpulse.swarm.protocol.identity import Identity, peer_id_of, public_key_of

PREFIX = "swpl1"
_MAX_LENGTH = 700
_HEAD = struct.Struct(">32s64s32s8sd?B")  # secret, signature, owner, instance, expiry or 0, observer, length of run id
_RUN_ID: TypeAdapter[RunId] = TypeAdapter(RunId)

REFUSALS: dict[Refusal, str] = {
    "uninvited": "its run is invite-only. Ask the organiser for a join line with an --invitation",
    "foreign": "this invitation is for another run. Ask the organiser for a new one",
    "expired": "this invitation has expired. Ask the organiser for a new one",
    "revoked": "the organiser has revoked this invitation",
    "observer": "this invitation is for watching only. Ask the organiser for one that lets you train",
}


@dataclass(frozen=True)
class AdmissionPolicy:
    """The facts about a run that a node needs in order to check a pass."""

    run_id: str
    instance: str
    owner: str
    revoked: frozenset[str] = frozenset()

    @classmethod
    def of(cls, spec: RunSpec, owner: str) -> Self:
        return cls(spec.run_id, spec.instance, owner, frozenset(spec.revoked))

    def refusal(self, shown: Pass | None, holder: str, now: float, *, writing: bool) -> Refusal | None:
        if shown is None:
            return "uninvited"
        if not _is_genuine(self.run_id, self.instance, self.owner, shown, holder):
            return "foreign"
        if shown.grant.id in self.revoked:
            return "revoked"
        if shown.grant.expires_at is not None and now >= shown.grant.expires_at:
            return "expired"
        return "observer" if writing and shown.grant.observer else None


@dataclass(frozen=True)
class Invitation:
    """A secret key, and the owner's signed grant that admits whoever holds it."""

    policy: AdmissionPolicy
    grant: Grant
    secret: bytes = field(repr=False)

    @classmethod
    def issue(cls, owner: Identity, spec: RunSpec, name: str, expires_at: float | None, observer: bool) -> Self:
        secret = secrets.token_bytes(32)
        policy = AdmissionPolicy(spec.run_id, spec.instance, owner.id)
        draft = Grant(key=_public(secret), name=name, expires_at=expires_at, observer=observer, signature=bytes(64))
        signature = owner.sign(_granting(policy.run_id, policy.instance, draft))[:64]
        return cls(policy, draft.model_copy(update={"signature": signature}), secret)

    @classmethod
    def parse(cls, text: str) -> Self:
        """Decode and verify a pasted invitation. No error quotes the text, which is still most of a secret."""
        text = "".join(visible(text[: 4 * _MAX_LENGTH]).split()).strip("'\"`<>.,")  # mail programs wrap long lines
        if text.startswith("swpl") and not text.startswith(PREFIX) and text[4:5].isdigit():
            raise ValueError("it was made by a newer swarmpulse. Upgrade swarmpulse")
        try:
            if not text.startswith(PREFIX) or len(text) > _MAX_LENGTH:
                raise ValueError
            raw = base58.b58decode(text.removeprefix(PREFIX))
            secret, signature, owner, instance, expiry, observer, length = _HEAD.unpack_from(raw)
            run_id = raw[_HEAD.size : _HEAD.size + length].decode()
            name = raw[_HEAD.size + length :].decode()
            policy = AdmissionPolicy(_RUN_ID.validate_python(run_id), instance.hex(), peer_id_of(owner))
            grant = Grant(
                key=_public(secret), name=name, expires_at=expiry or None, observer=observer, signature=signature
            )
            VerifyKey(owner).verify(_granting(run_id, policy.instance, grant), signature)
        except (ValueError, struct.error, BadSignatureError):
            raise ValueError(
                f"it is not an invitation, or is cut short. Copy all of the word that starts with {PREFIX}"
            ) from None
        return cls(policy, grant, secret)

    def reveal(self) -> str:
        policy = self.policy
        grant = self.grant
        run = public_key_of(policy.owner), bytes.fromhex(policy.instance)
        head = _HEAD.pack(self.secret, grant.signature, *run, grant.expires_at or 0, grant.observer, len(policy.run_id))
        return PREFIX + base58.b58encode(head + policy.run_id.encode() + grant.name.encode()).decode()

    def pass_for(self, holder: str) -> Pass:
        return Pass(grant=self.grant, binding=SigningKey(self.secret).sign(_binding(holder)).signature)


def _public(secret: bytes) -> bytes:
    return bytes(SigningKey(secret).verify_key)


# The signed messages below begin differently from each other and from a record, so no signature can serve as another.


def _granting(run_id: str, instance: str, grant: Grant) -> bytes:
    terms = struct.pack(">32sd?", grant.key, grant.expires_at or 0, grant.observer)
    return f"grant/1/{run_id}/{instance}/".encode() + terms + grant.name.encode()


def _binding(holder: str) -> bytes:
    return f"pass/1/{holder}".encode()


@lru_cache(maxsize=2**15)
def _is_genuine(run_id: str, instance: str, owner: str, shown: Pass, holder: str) -> bool:
    try:
        VerifyKey(public_key_of(owner)).verify(_granting(run_id, instance, shown.grant), shown.grant.signature)
        VerifyKey(shown.grant.key).verify(_binding(holder), shown.binding)
    except BadSignatureError:
        return False
    return True
