"""Passing signed control records from node to node by long poll, so that a decision arrives at once.

These are unary calls: under load the daemon loses streams, and polling does not scale.
"""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterator

from hivemind.p2p import P2P, PeerID

from swarmpulse.schemas.calls import WATCH, News, Watch
from swarmpulse.swarm.hive.gate import Gate
from swarmpulse.swarm.records import Kind, Record, encode
from swarmpulse.swarm.shelf import Shelf

_HOLD = 25.0
_MAX_WAITERS = 50_000
_LONGEST_RETRY = 5.0


class Relay:
    def __init__(self, p2p: P2P, gate: Gate) -> None:
        self._client, self._gate = p2p._client, gate
        self._waiters: dict[bytes, set[asyncio.Event]] = {}
        self._waiting = 0
        self.shelf = Shelf(on_change=self._wake)
        self.listening_to: set[PeerID] = set()

    async def news(self, known: dict[bytes, float], timeout: float) -> list[Record]:
        """The control records on our shelf that expire later than `known` says, as soon as there is one."""
        if not self._newer_than(known):
            with self._waiter(known) as changed, contextlib.suppress(TimeoutError):
                await asyncio.wait_for(changed.wait(), timeout)
        return self._newer_than(known)

    async def answer_watch(self, request: bytes, caller: PeerID) -> bytes:
        watch = Watch.model_validate_json(request)
        known, refusal = dict(watch.known), self._gate.refusal(watch.admission, caller)
        if refusal in ("revoked", "expired"):  # the spec is how such a peer learns that it must stop
            specs = [key for key in known for record in self.shelf.under(key, time.time()) if record.kind == Kind.SPEC]
            known = {key: known[key] for key in specs}
        elif refusal is not None:
            raise PermissionError(refusal)
        records = await self.news(known, _HOLD if self._waiting < _MAX_WAITERS else 0)
        return encode(News(records=[(record.key, record.raw) for record in records[:32]]))

    async def pull_once(self, source: PeerID, keys: list[bytes], timeout: float = _HOLD + 10) -> bool:
        """Whether the source answered. What it sent is verified by the shelf."""
        request = self._gate.stamp(Watch(known=list(self.expiries(keys).items())))
        try:
            reply = await asyncio.wait_for(self._client.call_unary_handler(source, WATCH, request), timeout)
            records = News.model_validate_json(reply).records
        except Exception:  # whatever the daemon or a stranger's reply raises
            return False
        for key, raw in records:
            if key in keys:
                self.shelf.offer(key, raw, time.time())
        return True

    async def listen_to(self, source: PeerID, keys: list[bytes], await_return: Callable[[], Awaitable[None]]) -> None:
        pause = 0.25
        while True:
            before, began = self.expiries(keys), time.monotonic()
            self.listening_to.add(source)
            answered = await self.pull_once(source, keys)
            if answered and (self.expiries(keys) != before or time.monotonic() - began > _HOLD / 2):
                pause = 0.25
                continue
            self.listening_to.discard(source)  # it is down, or answers at once with nothing
            await asyncio.sleep(pause)
            await await_return()
            pause = min(2 * pause, _LONGEST_RETRY)

    def expiries(self, keys: list[bytes]) -> dict[bytes, float]:
        now = time.time()
        return {key: max((record.expires_at for record in self.shelf.under(key, now)), default=0.0) for key in keys}

    def _newer_than(self, known: dict[bytes, float]) -> list[Record]:
        now = time.time()
        return [
            record
            for key, expiry in known.items()
            for record in self.shelf.under(key, now)
            if record.expires_at > expiry and record.kind != Kind.REPORT
        ]

    @contextlib.contextmanager
    def _waiter(self, keys: dict[bytes, float]) -> Iterator[asyncio.Event]:
        changed = asyncio.Event()
        self._waiting += 1
        for key in keys:
            self._waiters.setdefault(key, set()).add(changed)
        try:
            yield changed
        finally:
            self._waiting -= 1
            for key in keys:
                self._waiters[key].discard(changed)
                if not self._waiters[key]:
                    del self._waiters[key]

    def _wake(self, key: bytes) -> None:
        for changed in self._waiters.get(key, ()):
            changed.set()
