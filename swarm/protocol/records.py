"""Signed records, and the DHT keys under which they belong. docs/protocol.md gives the layout.

A record names its run, kind and signer, and those determine its key. So any node can tell a record that belongs under
a key from one that does not, without knowing the run, and nobody can write under another signer's control key.
"""

import hashlib
import math
import struct
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple, TypeVar

from nacl.bindings import crypto_sign_open
from nacl.exceptions import BadSignatureError
from pydantic import ValidationError

from swarmpulse.schemas.base import Message
from swarmpulse.swarm.protocol.identity import Identity

MessageT = TypeVar("MessageT", bound=Message)

VERSION = 1
SHARDS = 16
KEY_SUFFIX = b"swpl"  # XOR distance hardly depends on the last bytes, so they can mark a key as ours
_SHARD_NAMES = [bytes([shard]) for shard in range(SHARDS)]
_MAGIC = b"swpl"
_SIGNATURE_SIZE = 64
_HEADER = struct.Struct(">4sBBd32s8sB")  # magic, version, kind, expiry, signer, slot, length of the run id
_PLACE = struct.Struct(">6xd40s")
_RUN_ID_OFFSET = _SIGNATURE_SIZE + _HEADER.size
_CLOCK_ALLOWANCE = 300.0


class Kind(IntEnum):
    """What a record holds. The numbers go on the wire."""

    REPORT = 1
    SPEC = 2
    DECISION = 3
    SUMMARY = 4
    STANDING = 5


MAX_SIZE = {Kind.REPORT: 3072, Kind.SPEC: 65536, Kind.DECISION: 16384, Kind.SUMMARY: 98304, Kind.STANDING: 2048}
_KINDS = {kind.value: kind for kind in Kind}
_MONTH = 30 * 86400.0
MAX_LIFETIME = {
    Kind.REPORT: 6 * 3600.0,
    Kind.SPEC: _MONTH,
    Kind.DECISION: _MONTH,
    Kind.SUMMARY: _MONTH,
    Kind.STANDING: 600.0,
}


class Rejected(Exception):
    """Another node has sent something invalid. It is counted by `reason`, and never raised into training."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


class Record(NamedTuple):
    """A signed message as it lies in the DHT, with the fields of its header."""

    key: bytes
    kind: Kind
    run_id: str
    signer: bytes
    slot: bytes
    expires_at: float
    raw: bytes

    @property
    def subkey(self) -> bytes:
        return self.signer + self.slot

    def parse(self, model: type[MessageT]) -> MessageT:
        try:
            return model.model_validate_json(self.raw[_RUN_ID_OFFSET + len(self.run_id) :])
        except ValidationError as error:
            raise Rejected(reason_for(error)) from None


def reason_for(error: ValidationError) -> str:
    non_finite = any(each["type"] == "finite_number" for each in error.errors(include_url=False))
    return "non_finite" if non_finite else "invalid"


def key_for(kind: Kind, run_id: str, signer: bytes) -> bytes:
    return _key(kind, run_id, _SHARD_NAMES[signer[0] % SHARDS] if kind == Kind.REPORT else signer)


def report_keys(run_id: str) -> list[bytes]:
    return [_key(Kind.REPORT, run_id, shard) for shard in _SHARD_NAMES]


@lru_cache(maxsize=1024)
def _key(kind: Kind, run_id: str, place: bytes) -> bytes:
    return hashlib.sha256(bytes([kind, len(run_id)]) + run_id.encode() + place).digest()[:16] + KEY_SUFFIX


def sign(identity: Identity, kind: Kind, run_id: str, body: bytes, expires_at: float, slot: bytes = bytes(8)) -> Record:
    header = _HEADER.pack(_MAGIC, VERSION, kind, expires_at, identity.public_key, slot, len(run_id))
    raw = identity.sign(header + run_id.encode() + body)
    return Record(key_for(kind, run_id, identity.public_key), kind, run_id, identity.public_key, slot, expires_at, raw)


def encode(message: Message) -> bytes:
    return message.model_dump_json(exclude_none=True).encode()


def decode(model: type[MessageT], raw: bytes) -> MessageT | None:
    """The message in another node's bytes, or None if they are empty or invalid."""
    try:
        return model.model_validate_json(raw)
    except ValueError:
        return None


def latest_expiry(kind: Kind, now: float) -> float:
    return now + MAX_LIFETIME[kind] + _CLOCK_ALLOWANCE


def claimed_place(raw: bytes) -> tuple[bytes, float]:
    """The subkey and expiry that an unverified record claims, which is enough to skip one that is already known."""
    if len(raw) <= _RUN_ID_OFFSET:
        return b"", math.inf
    expires_at, subkey = _PLACE.unpack_from(raw, _SIGNATURE_SIZE)
    return subkey, expires_at


def verify(raw: bytes, key: bytes, now: float) -> Record:
    """Check a record that was found under `key`. The signature comes last, because it costs the most."""
    if len(raw) > MAX_SIZE[Kind.SUMMARY]:
        raise Rejected("oversized")
    if len(raw) <= _RUN_ID_OFFSET or not raw.startswith(_MAGIC, _SIGNATURE_SIZE):
        raise Rejected("unsigned")
    _, version, kind_number, expires_at, signer, slot, run_id_length = _HEADER.unpack_from(raw, _SIGNATURE_SIZE)
    if version != VERSION or kind_number not in MAX_SIZE:
        raise Rejected("unknown_version")
    kind = _KINDS[kind_number]
    if len(raw) > MAX_SIZE[kind]:
        raise Rejected("oversized")
    run_id = raw[_RUN_ID_OFFSET : _RUN_ID_OFFSET + run_id_length].decode("latin-1")
    if key != key_for(kind, run_id, signer):
        raise Rejected("misplaced")
    if expires_at <= now:
        raise Rejected("expired")
    if not expires_at <= latest_expiry(kind, now):  # NaN fails too
        raise Rejected("endless")
    try:
        crypto_sign_open(raw, signer)
    except BadSignatureError:
        raise Rejected("bad_signature") from None
    return Record(key, kind, run_id, signer, slot, expires_at, raw)
