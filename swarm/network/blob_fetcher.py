"""Downloading blobs over a link of any speed, from a mirror where there is one."""

import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from swarmpulse.schemas.chain import PART_SIZE
from swarmpulse.swarm.network.blob_sources import BlobSource
from swarmpulse.swarm.protocol.blobs import BlobStore, MissingBlob
from swarmpulse.swarm.runtime.errors import SwarmpulseError
from swarmpulse.swarm.runtime.waiting import wait_until

if TYPE_CHECKING:
    from swarmpulse.swarm.dht.node import Node

_MOST_AT_ONCE = 16
_BATCH_TIME = 1.0  # longer batches would make reports and decisions queue behind them
_FIRST_TIMEOUT = 10.0
_LONGEST_TIMEOUT = 640.0


class FetchFailed(SwarmpulseError):
    """The source gave no answer, or the download was called off. What has come is kept, so a retry resumes."""


class AdaptiveTimeout:
    """An adaptive timeout for one part of a download. It grows with slow attempts, so that slow links still finish."""

    def __init__(self) -> None:
        self.timeout = _FIRST_TIMEOUT

    def note(self, seconds: float) -> None:
        """Adjust the timeout to the duration of the last attempt, whether it succeeded or not."""
        self.timeout = min(max(_FIRST_TIMEOUT, 2 * seconds, self.timeout / 2), _LONGEST_TIMEOUT)


class BlobFetcher:
    """Downloads blobs into `store`, for one thread. It tries whom `source` names before their origin."""

    def __init__(
        self,
        node: "Node",
        store: BlobStore,
        cancelled: Callable[[], bool],
        source: BlobSource | None = None,
    ) -> None:
        self.bytes_received = 0
        self.store = store
        self._node = node
        self._cancelled = cancelled
        self._source = source
        self._at_once = 2
        self._patience = AdaptiveTimeout()

    def fetch(self, digests: Iterable[str], origin: str, on_bytes: Callable[[int], object] = int) -> None:
        """Download the blobs we lack. Raises `FetchFailed`, or `MissingBlob` if the coordinator `origin` lacks one."""
        wanted = [digest for digest in dict.fromkeys(digests) if digest not in self.store]
        while wanted:
            flow = self._node.traffic.down
            if wait_until(self._cancelled, flow.delay):
                raise FetchFailed("The download was called off.")
            if flow.bytes_per_second:
                self._at_once = max(1, min(self._at_once, int(_BATCH_TIME * flow.bytes_per_second / PART_SIZE)))
            batch = wanted[: self._at_once]
            wanted = wanted[self._at_once :]
            mirror = self._source.holder_of(batch) if self._source else None
            if mirror is not None:
                try:
                    self._fetch_batch(batch, mirror, origin, on_bytes)
                    continue
                except (MissingBlob, FetchFailed):
                    batch = [digest for digest in batch if digest not in self.store]
            self._fetch_batch(batch, origin, origin, on_bytes)
            if self._source and mirror:  # only now is it clear that the fault was the mirror's
                self._source.note_failure(mirror)

    def _fetch_batch(self, batch: list[str], source: str, origin: str, on_bytes: Callable[[int], object]) -> None:
        began = time.monotonic()
        outcomes = self._node.fetch_blobs(source, origin, batch, self.store.folder, self._patience.timeout)
        seconds = time.monotonic() - began
        self._patience.note(seconds)
        if seconds > 2 * _BATCH_TIME:
            self._at_once = max(1, self._at_once // 2)
        elif seconds < _BATCH_TIME / 2 and len(batch) == self._at_once:
            self._at_once = min(2 * self._at_once, _MOST_AT_ONCE)
        size = sum(each for each in outcomes if isinstance(each, int))
        self.bytes_received += size
        self._node.traffic.down.add(size, began)
        on_bytes(size)
        if "missing" in outcomes:
            raise MissingBlob(f"{source} no longer has all of it.")
        if "failed" in outcomes:
            raise FetchFailed(f"{source} does not answer.")
