"""Who, beside its origin, may have a blob. Blobs are verified by their digests, so no source needs to be trusted."""

import random
import time
from collections.abc import Collection, Sequence
from typing import Protocol

_AVOIDED_FOR = 300.0


class BlobSource(Protocol):
    """Tells a `BlobFetcher` whom to ask first. Several threads may use one."""

    def holder_of(self, digests: Sequence[str]) -> str | None:
        """A node that probably has these blobs. With None, their origin is asked."""

    def note_failure(self, node: str) -> None:
        """That node did not deliver what the origin then did."""


class Mirrors:
    """A `BlobSource` of nodes that pass on any blob. One that mirrors nothing says so at once, and is then avoided."""

    def __init__(self, own_id: str, initial_peers: Sequence[str]) -> None:
        self._own_id = own_id
        self._initial_peers = initial_peers
        self._nodes: list[str] = []
        self._avoided_until: dict[str, float] = {}

    def update(self, offered: Sequence[str], coordinators: Collection[str]) -> None:
        """Our initial peers come first, and then those that a coordinator has `offered`, in an order of our own."""
        spread = random.Random(self._own_id).sample(offered, len(offered))
        self._nodes = [each for each in dict.fromkeys([*self._initial_peers, *spread]) if each not in coordinators]

    def holder_of(self, digests: Sequence[str]) -> str | None:
        return next((each for each in self._nodes if self._avoided_until.get(each, 0) < time.monotonic()), None)

    def note_failure(self, node: str) -> None:
        self._avoided_until[node] = time.monotonic() + _AVOIDED_FOR
