"""The wire format of an update: header length, signed `UpdateInfo`, model buffers, witnesses, encoded gradient sum."""

import secrets
import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch

from swarmpulse.schemas.chain import MAX_SPANS, MAX_WITNESSES, ModelInfo, Spans, UpdateInfo
from swarmpulse.schemas.task import OptimizerWish
from swarmpulse.swarm.protocol.blobs import digest_of
from swarmpulse.swarm.protocol.documents import sign_document, verify_document
from swarmpulse.swarm.protocol.identity import Identity
from swarmpulse.swarm.protocol.records import Rejected
from swarmpulse.swarm.rounds.chain.tensors import as_bytes, from_bytes
from swarmpulse.swarm.rounds.codecs import update_codec
from swarmpulse.swarm.rounds.dealing import spans

WITNESS_SIZE = 16
_WITNESS = struct.Struct(f"<B{WITNESS_SIZE}s")
_LENGTH = struct.Struct("<H")
_USUAL_DOCUMENT = 1280
_LONGEST_SPAN = 42  # bytes of JSON


class Witness(NamedTuple):
    """Evidence that a peer computed one sequence's gradient: the signs of random projections of it."""

    age: int
    """The step of the weights that the peer used, counted from the update's base step."""
    signs: bytes


class Update(NamedTuple):
    """One upload from a peer: its encoded sum of gradients over `samples`, and its model's buffers."""

    base: str
    samples: int
    gradients: bytes
    buffers: torch.Tensor
    spans: Spans = ()
    witnesses: Sequence[Witness] = ()
    """One for each position in `spans`, in rising order."""
    wish: OptimizerWish | None = None


def pack_update(update: Update, signer: Identity, session: str, nonce: str | None = None) -> bytes:
    """Serialize and sign an update. To resend one, pass the same `nonce`, so that it cannot count twice."""
    witnesses = [_WITNESS.pack(*each) for each in update.witnesses]
    content = b"".join([as_bytes(update.buffers), *witnesses, update.gradients])
    info = UpdateInfo(
        session=session,
        nonce=nonce or secrets.token_hex(8),
        base=update.base,
        samples=update.samples,
        content=digest_of([content]),
        spans=update.spans,
        wish=update.wish,
        witnesses=len(witnesses),
    )
    document = sign_document(signer, info)
    return _LENGTH.pack(len(document)) + document + content


def unpack_update(raw: bytes, model: ModelInfo) -> tuple[str, UpdateInfo, Update]:
    """Verify an update, and return its signer's ID, header and still encoded content. Raises `Rejected`."""
    if len(raw) > max_update_size(model):
        raise Rejected("oversized")
    content_start = _LENGTH.size + int.from_bytes(raw[: _LENGTH.size], "little")
    signer, info = verify_document(raw[_LENGTH.size : content_start], UpdateInfo)
    witnesses_start = content_start + _buffers_size(model)
    gradients_start = witnesses_start + info.witnesses * _WITNESS.size
    if gradients_start > len(raw):
        raise Rejected("malformed")
    if digest_of([memoryview(raw)[content_start:]]) != info.content:
        raise Rejected("bad_signature")
    buffers = from_bytes(raw[content_start:witnesses_start])
    witnesses = list(map(Witness._make, _WITNESS.iter_unpack(raw[witnesses_start:gradients_start])))
    update = Update(
        info.base, info.samples, raw[gradients_start:], buffers, spans.union(info.spans), witnesses, info.wish
    )
    return signer, info, update


def usual_update_size(model: ModelInfo) -> int:
    """An update's size in bytes with a typical header, not counting the witnesses, which are few."""
    return _LENGTH.size + _USUAL_DOCUMENT + _buffers_size(model) + update_codec(model.parameters).max_size


def max_update_size(model: ModelInfo) -> int:
    of_dealt = MAX_WITNESSES * _WITNESS.size + MAX_SPANS * _LONGEST_SPAN
    return usual_update_size(model) + (of_dealt if model.start and model.start.corpus else 0)


def _buffers_size(model: ModelInfo) -> int:
    return 4 * sum(each.size for each in model.buffers)
