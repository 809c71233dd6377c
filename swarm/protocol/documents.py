"""Signed steps and updates. docs/sparse-rounds.md gives the layout."""

from typing import TypeVar

from nacl.bindings import crypto_sign_open
from nacl.exceptions import BadSignatureError
from pydantic import ValidationError

from swarmpulse.schemas.chain import Step, UpdateInfo
from swarmpulse.swarm.protocol.identity import Identity, peer_id_of
from swarmpulse.swarm.protocol.records import Rejected, encode, reason_for

Document = TypeVar("Document", Step, UpdateInfo)

# The prefixes differ from each other and from a record's and an invitation's, so no signature can serve as another.
_PREFIXES = {Step: b"step/2/", UpdateInfo: b"update/2/"}
_KEY_SIZE = 32
_SIGNATURE_SIZE = 64


def sign_document(identity: Identity, document: Step | UpdateInfo) -> bytes:
    return identity.public_key + identity.sign(_PREFIXES[type(document)] + encode(document))


def verify_document(raw: bytes, model: type[Document]) -> tuple[str, Document]:
    """Verify a signed document, and return its signer's ID and its content. Raises `Rejected`."""
    key = raw[:_KEY_SIZE]
    signed = raw[_KEY_SIZE:]
    prefix = _PREFIXES[model]
    if not signed.startswith(prefix, _SIGNATURE_SIZE):
        raise Rejected("malformed")
    try:
        return peer_id_of(key), model.model_validate_json(crypto_sign_open(signed, key)[len(prefix) :])
    except BadSignatureError:
        raise Rejected("bad_signature") from None
    except ValidationError as error:
        raise Rejected(reason_for(error)) from None
