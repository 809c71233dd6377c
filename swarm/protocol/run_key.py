"""The secret in a run's join line, without which nobody gets its weights, its data or a say in its steps.

The key is never sent. A node shows an HMAC of its own peer ID, which libp2p authenticates, so no other can reuse it.
"""

import hashlib
import hmac
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Self

from swarmpulse.schemas.spec import RunSpec
from swarmpulse.swarm.protocol.identity import Identity

SEPARATOR = "/key/"
_DIGITS = 32


@dataclass(frozen=True)
class RunKey:
    """A run's shared secret: 128 bits, in hexadecimal."""

    secret: str = field(repr=False)

    @classmethod
    def of(cls, owner: Identity, instance: str) -> Self:
        """Derive the key from the owner's key and the run's random instance, so that a recovered run keeps it."""
        return cls(hashlib.sha256(owner.sign(f"run-key/1/{instance}".encode())).hexdigest()[:_DIGITS])

    @classmethod
    def parse(cls, text: str) -> Self:
        """Validate a pasted key. The error never quotes the text: a damaged key is still most of a secret."""
        if not re.fullmatch(f"[0-9a-f]{{{_DIGITS}}}", text.lower()):
            raise ValueError(f"the key after {SEPARATOR} is cut short or altered. Copy the whole join line again")
        return cls(text.lower())

    @property
    def mark(self) -> str:
        """A public fingerprint of the key, which the spec can name without revealing it."""
        return self._tag("mark/1")[:16]

    def proof_for(self, holder: str) -> str:
        return self._tag(f"member/1/{holder}")

    def admits(self, proof: str | None, holder: str) -> bool:
        return hmac.compare_digest(proof or "", self.proof_for(holder))

    def _tag(self, message: str) -> str:
        return hmac.new(self.secret.encode(), message.encode(), "sha256").hexdigest()


def with_key(addresses: Iterable[str], key: RunKey | None) -> list[str]:
    return [address + (SEPARATOR + key.secret if key else "") for address in addresses]


def split_keys(addresses: Iterable[str]) -> tuple[list[str], list[RunKey]]:
    """The plain multiaddrs, and the keys that they carry."""
    parts = [address.partition(SEPARATOR) for address in addresses]
    keys = (RunKey.parse(text) for _, separator, text in parts if separator)
    return list(dict.fromkeys(address for address, _, _ in parts)), list(dict.fromkeys(keys))


def key_for_run(spec: RunSpec | None, keys: Sequence[RunKey]) -> RunKey | None:
    """The key that fits the spec, or else the first, for `key_problem` to report. None for a run without a key."""
    if not keys or (spec is not None and spec.key_mark is None):
        return None
    return next((key for key in keys if spec is not None and key.mark == spec.key_mark), keys[0])


def key_problem(spec: RunSpec, key: RunKey | None) -> str | None:
    """Why the holder of `key` has no access to this run's model, or None if it has."""
    if spec.key_mark is None or (key is not None and key.mark == spec.key_mark):
        return None
    if key is None:
        return (
            f"Run {spec.run_id} shares its model only with those who have its join line, whose address ends in "
            f"{SEPARATOR}... Ask the organiser for the whole line."
        )
    return f"The key in this address is not that of run {spec.run_id}. Ask the organiser for the present join line."


def without_keys(line: str) -> str:
    return re.sub(rf"{SEPARATOR}\w*", "", line)
