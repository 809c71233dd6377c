"""Serving, fetching and mirroring blobs, inside the DHT process."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Literal

from hivemind.p2p import PeerID

from swarmpulse.schemas.calls import BLOB, BlobRequest, Request
from swarmpulse.swarm.dht.auth import Auth
from swarmpulse.swarm.dht.metering import throttle_upload
from swarmpulse.swarm.protocol.blobs import BlobStore, MissingBlob, digest_of

Outcome = int | Literal["missing", "failed"]
"""A fetched blob's size; "missing" if the source lacks it; "failed" after no answer or the wrong bytes."""

_FOUND = b"\x01"
_MISSING = b"\x00"
_ORIGIN_TIMEOUT = 60.0
_MOST_READS_THROUGH = 256


class BlobService:
    """Serves and fetches blobs. As a mirror, it asks the coordinator once for each blob it lacks, and caches it."""

    def __init__(
        self,
        auth: Auth,
        ask: Callable[[str, str, Request, float], Awaitable[bytes]],
        knows_coordinator: Callable[[str], bool],
    ) -> None:
        self._auth = auth
        self._ask = ask
        self._knows_coordinator = knows_coordinator
        self._store = BlobStore(Path())
        self._capacity = 0
        self._mirrored: dict[str, int] = {}  # size by digest, least recently used first
        self._reads_through: dict[str, asyncio.Task[bytes]] = {}

    def serve(self, store: BlobStore, mirror_capacity: int) -> None:
        self._store = store
        self._capacity = mirror_capacity
        if mirror_capacity:
            self._store.keep_only(set())

    async def answer(self, raw: bytes, caller: PeerID) -> bytes:
        request = BlobRequest.model_validate_json(raw)
        self._auth.admit_member(request, caller)
        digest = request.digest
        with contextlib.suppress(MissingBlob):
            content = self._store.get(digest)
            if digest in self._mirrored:
                self._mirrored[digest] = self._mirrored.pop(digest)
            await throttle_upload(len(content))
            return _FOUND + content
        if digest not in self._reads_through:
            has_room = self._capacity and len(self._reads_through) < _MOST_READS_THROUGH
            if not has_room or not self._knows_coordinator(request.origin):
                return _MISSING
            self._reads_through[digest] = asyncio.create_task(self._read_through(request))
        return await asyncio.shield(self._reads_through[digest])

    async def fetch(self, source: str, origin: str, digests: list[str], folder: Path, timeout: float) -> list[Outcome]:
        async def fetch_one(digest: str) -> Outcome:
            reply = await self._ask(source, BLOB, BlobRequest(digest=digest, origin=origin), timeout)
            if not _is_genuine(reply, digest):
                return "missing" if reply == _MISSING else "failed"
            BlobStore(folder).put(memoryview(reply)[1:])
            return len(reply) - 1

        return await asyncio.gather(*map(fetch_one, digests))

    async def _read_through(self, request: BlobRequest) -> bytes:
        try:
            reply = await self._ask(request.origin, BLOB, request, _ORIGIN_TIMEOUT)
        finally:
            del self._reads_through[request.digest]
        if not _is_genuine(reply, request.digest):
            return _MISSING
        with contextlib.suppress(OSError):  # a mirror with a full disk can still pass it on
            self._store.put(memoryview(reply)[1:])
            self._mirrored[request.digest] = len(reply)
            excess = sum(self._mirrored.values()) - self._capacity
            while excess > 0:
                oldest = next(iter(self._mirrored))
                excess -= self._mirrored.pop(oldest)
                self._store.remove(oldest)
        return reply


def _is_genuine(reply: bytes, digest: str) -> bool:
    return reply.startswith(_FOUND) and digest_of([memoryview(reply)[1:]]) == digest
