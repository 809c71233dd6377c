"""Stores and reads that go straight to a key's replicas.

hivemind's `store` and `get` first download and verify the key's whole dictionary from five nodes, which makes a round
of reports quadratic, and drop a node's whole reply for one bad entry.
"""

import asyncio
import random
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

import msgpack
from hivemind.dht.node import DHTNode
from hivemind.dht.routing import DHTID
from hivemind.p2p import PeerID
from hivemind.proto import dht_pb2

from swarmpulse.swarm.dht.stock import StockEntry
from swarmpulse.swarm.protocol.records import Record

_CANDIDATES = 12
_LOOKUP_PERIOD = 60.0
_SMALL_SWARM_LOOKUP_PERIOD = 3.0  # lookups are cheap then, and one departure could cut us off
_HANDOVER = 3 * _LOOKUP_PERIOD  # writers may take this long to notice a key's new replicas
_FAILURE_MEMORY = 30.0
_REFUSAL_MEMORY = 600.0
_FIND_TIMEOUT = 5.0
_GRACE = 1.0  # for the other replicas, once one has acknowledged


@dataclass
class _KeyState:
    """One key's candidate replicas, the lookup that finds them, and when each replica was last read."""

    candidates: dict[DHTID, PeerID] = field(default_factory=dict)
    lookup: asyncio.Task[None] | None = None
    looked_up_at: float | None = None
    read_from: dict[PeerID, float] = field(default_factory=dict)


class Replicas:
    """Finds the nodes that should hold a key, and stores to and reads from them directly."""

    def __init__(self, node: DHTNode) -> None:
        self._node = node
        self._protocol = node.protocol
        self._keys: dict[bytes, _KeyState] = {}
        self._failed_at: dict[PeerID, float] = {}
        self._refused_at: dict[tuple[PeerID, bytes], float] = {}
        self._looked_up_at = 0.0
        self.skips_full = False
        """Whether to skip, for a while, a replica that has refused a report. Large swarms do."""

    async def store_report(self, record: Record, count: int, coordinators: list[PeerID], urgent: bool) -> int:
        """Store a report. Unless two replicas take it, the coordinators get it too: a lone replica may be lying."""
        full = {peer for peer, key in self._refused_at if key == record.key and self.skips_full} - {*coordinators}
        stored = await self.store(record, count, coordinators if urgent else [], skip=full)
        if stored < 2 and not urgent:
            spare = [each for each in coordinators if not stored or self.usable(each)]
            stored += await self.store(record, 0, spare, skip=await self.nearest(record.key, count))
        if not stored:
            self._refused_at.clear()
        return stored

    async def store(
        self, record: Record | StockEntry, count: int, also: list[PeerID], skip: Iterable[PeerID] = ()
    ) -> int:
        """Store a record, and count the other nodes that took it. Ours does not count: it accepts even when cut off."""
        asked = {self._node.peer_id, *skip}
        stored = 0
        for _ in range(3):  # later rounds go to the nodes that take the place of those that failed
            peers = {*await self.nearest(record.key, count), *also} - asked
            asked |= peers
            pending = {asyncio.create_task(self._store_at(peer, record)) for peer in peers}
            while pending:
                patience = _GRACE if stored else None
                done, pending = await asyncio.wait(pending, timeout=patience, return_when=asyncio.FIRST_COMPLETED)
                stored += sum(task.result() for task in done)
                if not done:
                    return stored  # the slow ones carry on in the background
        return stored

    async def store_at_all(self, peers: list[PeerID], record: Record) -> None:
        await asyncio.gather(*(self._store_at(peer, record) for peer in peers if peer != self._node.peer_id))

    async def read(self, key: bytes, count: int, *, blame: bool = True) -> list[list[StockEntry] | None]:
        """Each replica's entries, unverified, or None for one that did not answer.

        Without `blame`, silence does not count as a node's failure: the key may have outgrown a reply.
        """
        return await asyncio.gather(*(self.read_at(peer, key, blame) for peer in await self.sources(key, count)))

    async def sources(self, key: bytes, count: int) -> list[PeerID]:
        """The nodes to read a key from: its replicas, followed by those that they have just replaced."""
        current = await self.nearest(key, count)
        now = time.monotonic()
        state = self._keys[key]
        former = [
            peer
            for peer, last in sorted(state.read_from.items(), key=lambda item: -item[1])
            if peer not in current and now - last < _HANDOVER and self.usable(peer)
        ][:count]
        state.read_from = {peer: state.read_from[peer] for peer in former} | dict.fromkeys(current, now)
        return current + former

    async def nearest(self, key: bytes, count: int) -> list[PeerID]:
        """The `count` usable nodes nearest to a key. Its first lookup is awaited; later ones run in the background."""
        key_id = DHTID.from_bytes(key)
        state = self._keys.setdefault(key, _KeyState())
        known = dict(self._protocol.routing_table.get_nearest_neighbors(key_id, _CANDIDATES, self._node.node_id))
        if state.lookup is None and (state.looked_up_at is None or self._is_due(state.looked_up_at, len(known))):
            state.lookup = asyncio.create_task(self._look_up(key_id, state))
            self._looked_up_at = time.monotonic()
        if state.lookup is not None and state.looked_up_at is None:
            await asyncio.wait([state.lookup], timeout=_FIND_TIMEOUT)
        candidates = state.candidates | known
        by_distance = (candidates[node_id] for node_id in sorted(candidates, key=key_id.xor_distance))
        return list(dict.fromkeys(filter(self.usable, by_distance)))[:count]

    def we_are_a_replica(self, key: bytes, others: list[PeerID], count: int) -> bool:
        key_id = DHTID.from_bytes(key)
        table = self._protocol.routing_table
        node_ids = {peer: node_id for node_id, peer in self._keys[key].candidates.items()} | table.peer_id_to_uid
        ours = key_id.xor_distance(self._node.node_id)
        closer = sum(key_id.xor_distance(node_ids[peer]) < ours for peer in others if peer in node_ids)
        return not self._protocol.client_mode and closer < count

    def sweep(self) -> None:
        now = time.monotonic()
        self._failed_at = {peer: when for peer, when in self._failed_at.items() if now - when < _FAILURE_MEMORY}
        self._refused_at = {pair: when for pair, when in self._refused_at.items() if now - when < _REFUSAL_MEMORY}

    def _is_due(self, looked_up_at: float, known_nodes: int) -> bool:
        """Whether a key needs a new lookup. In a small swarm any lookup meets every node, so one serves all keys."""
        if known_nodes < _CANDIDATES:
            return time.monotonic() - self._looked_up_at > _SMALL_SWARM_LOOKUP_PERIOD * max(1, known_nodes - 2)
        return time.monotonic() - looked_up_at > _LOOKUP_PERIOD * random.uniform(1, 1.5)

    async def _look_up(self, key_id: DHTID, state: _KeyState) -> None:
        beside = DHTID(key_id ^ 1)  # has the same neighbours as the key, but no value to download
        try:
            found = await self._node.find_nearest_nodes([beside], k_nearest=_CANDIDATES, exclude_self=True)
            state.candidates = {node_id: peer for node_id, peer in found[beside].items() if peer != self._node.peer_id}
        finally:
            state.looked_up_at = time.monotonic()
            state.lookup = None

    def usable(self, peer: PeerID) -> bool:
        # A failure takes a node out of the routing table, and any later contact puts it back.
        return peer in self._protocol.routing_table or peer not in self._failed_at

    async def note_failure(self, peer: PeerID) -> None:
        self._failed_at[peer] = time.monotonic()
        await self._protocol.update_routing_table(None, peer, responded=False)

    async def _store_at(self, peer: PeerID, record: Record | StockEntry) -> bool:
        key_id = DHTID.from_bytes(record.key)
        answers = await self._protocol.call_store(peer, [key_id], [record.raw], [record.expires_at], [record.subkey])
        if answers is None:
            await self.note_failure(peer)
        elif not answers[0]:
            self._refused_at[peer, record.key] = time.monotonic()
        return bool(answers and answers[0])

    async def read_at(self, peer: PeerID, key: bytes, blame: bool = True) -> list[StockEntry] | None:
        request = dht_pb2.FindRequest(keys=[key], peer=self._protocol.node_info)
        try:
            response = await self._protocol.get_stub(peer).rpc_find(request, timeout=_FIND_TIMEOUT)
            return _entries_in(key, response.results[0])
        except Exception:  # whatever the daemon or a stranger's reply raises
            if blame:
                await self.note_failure(peer)
            return None


def _entries_in(key: bytes, result: dht_pb2.FindResult) -> list[StockEntry]:
    """The entries in a find result. A field of the wrong type becomes empty, so readers reject and count it."""
    if result.type == dht_pb2.FOUND_REGULAR:
        return [StockEntry(key, b"", result.value, result.expiration_time)]
    if result.type != dht_pb2.FOUND_DICTIONARY:
        return []
    _, _, entries = msgpack.unpackb(msgpack.unpackb(result.value).data, strict_map_key=False)
    return [
        StockEntry(key, subkey if type(subkey) is bytes else b"", raw if type(raw) is bytes else b"", float(expiry))
        for subkey, raw, expiry in entries
    ]
