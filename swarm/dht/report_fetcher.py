"""Collecting reports from their replicas: each node sends only what is new, and what no other has sent."""

import asyncio
import math
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import msgpack
from hivemind.dht.node import DHTNode
from hivemind.p2p import PeerID

from swarmpulse.schemas.calls import CHANGES, Changes, ChangesRequest
from swarmpulse.swarm.dht.auth import Auth
from swarmpulse.swarm.dht.replicas import Replicas
from swarmpulse.swarm.protocol.record_store import DIGEST_SIZE, RecordStore, digest

REPORT_REPLICAS = 3
_TIME_PER_NODE = 5.0  # for all of a node's pages, so that no node can hold up a refresh
_MAX_HAVE = 2**20 // DIGEST_SIZE
_MAX_PAGES = 8  # from one node in one turn. The next turn goes on from there

Cursors = dict[str, tuple[str, dict[bytes, int]]]
"""How far a reader has come: for each node, the ID of its store and a mark for each key."""


@dataclass
class Fetched:
    """The reports that one fetch brought, unverified, and where the next one should go on."""

    values: dict[bytes, set[bytes]]
    """The raw reports, by key. A plain hivemind node sends all that it has, not only the new ones."""
    cursors: Cursors = field(default_factory=dict)
    complete: bool = True
    refused: Counter[str] = field(default_factory=Counter)
    """How many records our own store has refused since the last fetch, by reason."""


class ReportFetcher:
    """Asks the replicas for the reports that are new to us, and answers that question for others."""

    def __init__(self, node: DHTNode, replicas: Replicas, record_store: RecordStore, auth: Auth) -> None:
        self._node = node
        self._replicas = replicas
        self._record_store = record_store
        self._auth = auth

    async def answer(self, request: bytes, caller: PeerID) -> bytes:
        changes = self._record_store.changes(ChangesRequest.model_validate_json(request), time.time())
        return bytes(msgpack.packb(changes.model_dump()))

    async def fetch(self, keys: list[bytes], cursors: Cursors, coordinators: set[PeerID]) -> Fetched:
        """Fetch new reports from each key's replicas, and from the `coordinators`, which hold any overflow."""
        us = self._node.peer_id
        fetched = Fetched({key: set() for key in keys}, refused=self._record_store.rejected)
        self._record_store.rejected = Counter()
        sources = await asyncio.gather(*(self._replicas.sources(key, REPORT_REPLICAS) for key in keys))
        wanted: dict[PeerID, list[bytes]] = defaultdict(list)
        for key, replicas in zip(keys, sources, strict=True):
            for peer in {*replicas, *filter(self._replicas.usable, coordinators), us}:
                wanted[peer].append(key)
        fetched.cursors = {name: cursors[name] for peer in wanted if (name := peer.to_base58()) in cursors}
        full_at: dict[PeerID, dict[bytes, bool]] = defaultdict(dict)
        first = {us} | _covering(sources)
        for peers in first, wanted.keys() - first:
            have = {key: list(map(digest, values)) for key, values in fetched.values.items()}
            await asyncio.gather(*(self._read(peer, wanted[peer], have, fetched, full_at[peer]) for peer in peers))
        for key, replicas in zip(keys, sources, strict=True):
            we_hold_it = self._replicas.we_are_a_replica(key, replicas[:REPORT_REPLICAS], REPORT_REPLICAS)
            answers = [full_at[peer][key] for peer in replicas + [us] * we_hold_it if key in full_at[peer]]
            spares = [full_at[peer][key] for peer in coordinators if key in full_at[peer]]
            fetched.complete &= bool(answers) and not all(answers + spares)
        return fetched

    async def _read(
        self, peer: PeerID, keys: list[bytes], have: dict[bytes, list[bytes]], fetched: Fetched, full: dict[bytes, bool]
    ) -> None:
        """Page `peer`'s reports into `fetched`. For each key read to its end, `full` says if it turns reports away."""
        name = peer.to_base58()
        digests = b"".join([each for key in keys for each in have[key]][:_MAX_HAVE])
        give_up = time.monotonic() + _TIME_PER_NODE
        for number in range(_MAX_PAGES):
            store_id, marks = fetched.cursors.get(name, (None, {}))
            since = ChangesRequest(store_id=store_id, marks=[(key, marks.get(key, 0)) for key in keys], have=digests)
            try:
                page = await self._ask(peer, since, give_up)
            except TimeoutError:
                if number == 0:
                    await self._replicas.note_failure(peer)
                return
            except Exception:  # the peer is down or is a plain hivemind node; the daemon's errors vary
                await self._read_plainly(peer, keys, fetched, full)
                return
            shards = [each for each in page.shards if each.key in keys]
            for shard in shards:
                fetched.values[shard.key].update(shard.records)
            full |= {shard.key: shard.full for shard in shards if not shard.more}
            fetched.cursors[name] = page.store_id, {each.key: each.mark for each in shards}
            if full.keys() >= set(keys) or not any(shard.records for shard in shards):
                return

    async def _ask(self, peer: PeerID, since: ChangesRequest, give_up: float) -> Changes:
        if peer == self._node.peer_id:
            return self._record_store.changes(since, time.time(), room=math.inf)
        call = self._node.p2p._client.call_unary_handler(peer, CHANGES, self._auth.stamp(since))
        return Changes.model_validate(msgpack.unpackb(await asyncio.wait_for(call, give_up - time.monotonic())))

    async def _read_plainly(self, peer: PeerID, keys: list[bytes], fetched: Fetched, full: dict[bytes, bool]) -> None:
        replies = await asyncio.gather(*(self._replicas.read_at(peer, key) for key in keys))
        for key, entries in zip(keys, replies, strict=True):
            if entries is not None:
                fetched.values[key].update(entry.raw for entry in entries)
                full[key] = False


def _covering(sources: list[list[PeerID]]) -> set[PeerID]:
    """A few nodes that hold every key between them. They are asked first, and the others for what these lacked."""
    chosen = set()
    open_keys = [replicas[:REPORT_REPLICAS] for replicas in sources if replicas]
    while open_keys:
        ((best, _),) = Counter(peer for replicas in open_keys for peer in replicas).most_common(1)
        chosen.add(best)
        open_keys = [replicas for replicas in open_keys if best not in replicas]
    return chosen
