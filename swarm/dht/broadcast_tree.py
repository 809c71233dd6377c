"""Passing signed control records from node to node by long poll, so that a decision arrives at once.

These are unary calls: under load the daemon loses streams, and polling does not scale.

The daemon trims its connections above 512, so a node takes only so many listeners and refers the rest to those. That
makes a tree. A referred node listens on two branches, so that no single node can keep a decision from it.
"""

import asyncio
import contextlib
import random
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import lru_cache

from hivemind.p2p import P2P, PeerID

from swarmpulse.schemas.calls import WATCH, News, Watch
from swarmpulse.swarm.control.load import Load
from swarmpulse.swarm.dht.auth import Auth
from swarmpulse.swarm.protocol.record_store import RecordStore
from swarmpulse.swarm.protocol.records import Kind, Record, encode

_HOLD = 25.0
_INSIST_FOR = 600.0
_PAUSE_AFTER_REFUSAL = 60.0
_MAX_WAITERS = 50_000
_LONGEST_RETRY = 5.0
_REFERRALS = 4
_BRANCHES = 2
_MAX_HOPS = 12


class BroadcastTree:
    """Gets control records from other nodes by long polls, and passes them on to those that poll us."""

    def __init__(self, p2p: P2P, auth: Auth, *, serves: bool) -> None:
        self.max_listeners = Load().listeners
        self._serves = serves
        self._listeners: dict[bool, dict[PeerID, float]] = {False: {}, True: {}}  # keyed by `Watch.serves`
        self._client = p2p._client
        self._own_id = p2p.peer_id
        self._auth = auth
        self._waiters: dict[bytes, dict[asyncio.Event, None]] = {}  # first come, first woken
        self._waiting = 0
        self.record_store = RecordStore(on_change=self._wake)
        self.listening_to: set[PeerID] = set()

    async def news(self, known: dict[bytes, float], timeout: float) -> list[Record]:
        """Wait up to `timeout` for stored control records that expire later than `known` says, and return them."""
        if not self._newer_than(known):
            with self._waiter(known) as changed, contextlib.suppress(TimeoutError):
                await asyncio.wait_for(changed.wait(), timeout)
        return self._newer_than(known)

    async def answer_watch(self, request: bytes, caller: PeerID) -> bytes:
        watch = Watch.model_validate_json(request)
        known = dict(watch.known)
        refusal = self._auth.refusal(watch.admission, caller)
        if refusal in ("revoked", "expired"):  # the spec is how such a peer learns that it must stop
            specs = [
                key for key in known for record in self.record_store.under(key, time.time()) if record.kind == Kind.SPEC
            ]
            known = {key: known[key] for key in specs}
        elif refusal is not None:
            raise PermissionError(refusal)
        if not self._admit(caller, watch):
            others = list(self._listeners[True])
            chosen = [each.to_base58() for each in random.sample(others, min(len(others), _REFERRALS))]
            return encode(News(records=_pairs(self._newer_than(known)), ask_instead=chosen))
        return _encoded(tuple(await self.news(known, _HOLD if self._waiting < _MAX_WAITERS else 0)))

    async def pull_once(
        self, source: PeerID, keys: list[bytes], timeout: float = _HOLD + 10, *, insist: bool = False
    ) -> News | None:
        """Poll `source` once, and offer its records to the store, which verifies them. None if it did not answer."""
        watch = Watch(known=list(self.expiries(keys).items()), serves=self._serves, insists=insist)
        try:
            call = self._client.call_unary_handler(source, WATCH, self._auth.stamp(watch))
            news = News.model_validate_json(await asyncio.wait_for(call, timeout))
        except Exception:  # whatever the daemon or a stranger's reply raises
            return None
        for key, raw in news.records:
            if key in keys:
                self.record_store.offer(key, raw, time.time())
        return news

    async def listen_to(self, source: PeerID, keys: list[bytes], await_return: Callable[[], Awaitable[None]]) -> None:
        pause = 0.25
        while True:
            began = time.monotonic()
            self.listening_to.add(source)
            referred = await self._keep_polling(source, keys)
            if referred is not None and not await self._listen_on_branches(referred, keys):
                with contextlib.suppress(TimeoutError):  # try the tree again later: nodes with room may have joined
                    await asyncio.wait_for(self._insist(source, keys), _INSIST_FOR)
            self.listening_to.discard(source)
            pause = 0.25 if time.monotonic() - began > _HOLD / 2 else min(2 * pause, _LONGEST_RETRY)
            await asyncio.sleep(pause * random.uniform(0.5, 1))
            await await_return()

    async def _insist(self, source: PeerID, keys: list[bytes]) -> None:
        if await self._keep_polling(source, keys, insist=True) is not None:
            await asyncio.sleep(_PAUSE_AFTER_REFUSAL)  # a volunteer refused; we listen to the coordinators too

    async def _keep_polling(self, source: PeerID, keys: list[bytes], *, insist: bool = False) -> list[PeerID] | None:
        """Poll `source` until it refers us to others, and return them. None if it fails or answers empty at once."""
        while True:
            before = self.expiries(keys)
            began = time.monotonic()
            if (news := await self.pull_once(source, keys, insist=insist)) is None:
                return None
            if news.ask_instead is not None:
                return [peer for peer in map(PeerID.from_base58, news.ask_instead) if peer != self._own_id]
            if self.expiries(keys) == before and time.monotonic() - began < _HOLD / 2:
                return None

    async def _listen_on_branches(self, referred: list[PeerID], keys: list[bytes]) -> bool:
        """Listen through the `referred` nodes until one branch fails. Returns whether they lasted a while."""
        began = time.monotonic()
        lines = [asyncio.create_task(self._descend(referred[n::_BRANCHES], keys)) for n in range(_BRANCHES)]
        try:
            await asyncio.wait(lines[: len(referred)] or lines, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for line in lines:
                line.cancel()
        return time.monotonic() - began > _HOLD / 2

    async def _descend(self, candidates: list[PeerID], keys: list[bytes]) -> None:
        for _ in range(_MAX_HOPS):
            if candidates:
                candidates += await self._keep_polling(candidates.pop(), keys) or []

    def _admit(self, caller: PeerID, watch: Watch) -> bool:
        """Whether to take `caller` as a listener. Clients have their own quota, so they never crowd out servers."""
        now = time.monotonic()
        listeners = self._listeners[watch.serves]
        while listeners and now - listeners[oldest := next(iter(listeners))] > _HOLD + 10:
            del listeners[oldest]
        if listeners.pop(caller, None) is None and len(listeners) >= self.max_listeners:
            return watch.insists and self.record_store.report_quota is None  # only volunteers have a quota
        listeners[caller] = now
        return True

    def expiries(self, keys: list[bytes]) -> dict[bytes, float]:
        now = time.time()
        return {
            key: max((record.expires_at for record in self.record_store.under(key, now)), default=0.0) for key in keys
        }

    def _newer_than(self, known: dict[bytes, float]) -> list[Record]:
        now = time.time()
        return [
            record
            for key, expiry in known.items()
            for record in self.record_store.under(key, now)
            if record.expires_at > expiry and record.kind != Kind.REPORT
        ]

    @contextlib.contextmanager
    def _waiter(self, keys: dict[bytes, float]) -> Iterator[asyncio.Event]:
        changed = asyncio.Event()
        self._waiting += 1
        for key in keys:
            self._waiters.setdefault(key, {})[changed] = None
        try:
            yield changed
        finally:
            self._waiting -= 1
            for key in keys:
                del self._waiters[key][changed]
                if not self._waiters[key]:
                    del self._waiters[key]

    def _wake(self, key: bytes) -> None:
        for changed in self._waiters.get(key, ()):
            changed.set()


def _pairs(records: Sequence[Record]) -> list[tuple[bytes, bytes]]:
    return [(record.key, record.raw) for record in records[:32]]


@lru_cache(maxsize=8)
def _encoded(records: tuple[Record, ...]) -> bytes:
    """The encoded reply, cached because all waiting listeners get the same one."""
    return encode(News(records=_pairs(records)))
