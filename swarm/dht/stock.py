"""The records of hivemind's own examples and Optimizer: `{run_id}_metrics` and `{run_id}_progress`, signed with RSA."""

import hashlib
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import base58
import pydantic.v1
from hivemind.dht.crypto import RSASignatureValidator
from hivemind.dht.routing import DHTID
from hivemind.dht.schema import BytesWithPublicKey, SchemaValidator
from hivemind.dht.validation import DHTRecord, RecordValidatorBase
from hivemind.utils import MSGPackSerializer
from hivemind.utils.crypto import RSAPrivateKey
from loguru import logger
from pydantic import ValidationError

from swarmpulse.schemas.report import LocalMetrics
from swarmpulse.swarm.protocol.addresses import most_reachable, peer_id_in
from swarmpulse.swarm.protocol.records import Rejected, reason_for

REPLICAS = 5  # hivemind's default
_MAX_SIZE = 2048
_LONGEST_LIFE = 86400.0
_CHECKER = RSASignatureValidator.__new__(RSASignatureValidator)  # checking needs no key, and making one takes time


class StockEntry(NamedTuple):
    """One peer's entry under a key of hivemind's own recipe, unverified."""

    key: bytes
    subkey: bytes
    raw: bytes
    expires_at: float


def key_of(run_id: str, name: str) -> bytes:
    return bytes(DHTID.generate(source=f"{run_id}_{name}").to_bytes())


def state_prefix(run_id: str) -> str:
    """The name that hivemind's optimizer gives the averager that serves its weights."""
    return f"{run_id}_state_averager"


def signer_of(subkey: bytes) -> str:
    """An ID for the RSA key that owns a subkey, in the form of a hashed peer ID. Stock records give no other."""
    owners = RSASignatureValidator._PUBLIC_KEY_RE.findall(subkey[:_MAX_SIZE])
    if not owners:
        raise Rejected("unsigned")
    return base58.b58encode(b"\x12\x20" + hashlib.sha256(owners[0]).digest()).decode()


def open_entry(entry: StockEntry, now: float) -> LocalMetrics | None:
    """Verify and parse an entry. None is the Optimizer's goodbye. A progress record has no loss, so 0 `mini_steps`."""
    if len(entry.raw) > _MAX_SIZE or len(entry.subkey) > _MAX_SIZE:
        raise Rejected("oversized")
    if not (math.isfinite(entry.expires_at) and entry.expires_at <= now + _LONGEST_LIFE):
        raise Rejected("endless")
    record = DHTRecord(entry.key, MSGPackSerializer.dumps(entry.subkey), entry.raw, entry.expires_at)
    try:
        genuine = _CHECKER.validate(record)
        value = MSGPackSerializer.loads(_CHECKER.strip_value(record)) if genuine else None
    except Exception:  # a malformed key or value, in whatever way its parser says so
        raise Rejected("invalid") from None
    if not genuine:
        raise Rejected("bad_signature")
    if isinstance(value, dict) and "epoch" in value:
        value = {**value, "step": value["epoch"], "loss": 0.0, "mini_steps": 0}
    try:
        return None if value is None else LocalMetrics.model_validate(value)
    except ValidationError as error:
        raise Rejected(reason_for(error)) from None


class StockSigner:
    """Signs stock records. A DHT honours only its first RSA signer, so all our records on it must use that key."""

    def __init__(self, key: RSAPrivateKey | None) -> None:
        self.key = key or RSAPrivateKey.process_wide()
        self._validator = RSASignatureValidator(self.key)
        self.id = signer_of(self._validator.local_public_key)

    def sign(self, run_id: str, metrics: LocalMetrics, expires_at: float) -> StockEntry:
        key = key_of(run_id, "metrics")
        subkey = self._validator.local_public_key
        record = DHTRecord(key, MSGPackSerializer.dumps(subkey), MSGPackSerializer.dumps(metrics.dict()), expires_at)
        return StockEntry(key, subkey, self._validator.sign_value(record), expires_at)


def make_validators(prefix: str) -> tuple[list[RecordValidatorBase], bytes]:
    """The validators for a DHT that carries `{prefix}_metrics`, and the subkey under which this process may write.

    They accept what stock nodes accept: one entry that a stricter node refused would cost it a replica's whole reply.
    """
    count = pydantic.v1.conint(ge=0, strict=True)
    v1 = pydantic.v1  # SchemaValidator knows only pydantic 1
    fields: dict[str, Any] = dict.fromkeys(("step", "samples_accumulated", "mini_steps"), (count, ...))
    fields |= {"samples_per_second": (v1.confloat(ge=0.0, strict=True), ...), "loss": (v1.StrictFloat, ...)}
    metrics: Any = dict.__class_getitem__((BytesWithPublicKey, v1.create_model("StockMetrics", **fields)))
    signatures = RSASignatureValidator()
    schema = v1.create_model("StockSchema", metrics=(metrics, ...))
    return [SchemaValidator(schema, prefix=prefix), signatures], signatures.local_public_key


def log_visible_maddrs(visible_maddrs: Iterable[object], only_p2p: bool) -> None:
    """Log how to join through a node with these addresses, which may be strings or of either `Multiaddr` class."""
    addresses = [str(address) for address in visible_maddrs]
    if not addresses:
        logger.warning("This node has no visible address, so nobody can join through it.")
        return
    best = most_reachable(addresses)
    chosen = f"/p2p/{peer_id_in(best)}" if only_p2p else best
    logger.info("Others join through this node with --initial_peers {}", chosen)
    logger.info("Visible multiaddrs: {}", " ".join(addresses))
