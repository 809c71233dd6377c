"""swarmpulse's code inside the DHT process. `node.Node` calls its public coroutines, and documents them."""

import asyncio
import contextlib
import random
import socket
import time
from collections.abc import Callable, Coroutine, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeVar, cast

from hivemind import DHT
from hivemind.dht.node import DHTNode
from hivemind.p2p import PeerID
from hivemind.utils.crypto import RSAPrivateKey

from swarmpulse.schemas.admission import Pass
from swarmpulse.schemas.calls import (
    BLOB,
    CHANGES,
    HELLO,
    MEMBER,
    WATCH,
    Hello,
    Layout,
    Offer,
    Request,
)
from swarmpulse.swarm.control.load import Load
from swarmpulse.swarm.dht.auth import Auth, Handler
from swarmpulse.swarm.dht.blob_service import BlobService, Outcome
from swarmpulse.swarm.dht.broadcast_tree import BroadcastTree
from swarmpulse.swarm.dht.channel import serve
from swarmpulse.swarm.dht.fork_safety import LiveCalls
from swarmpulse.swarm.dht.mailbox import Question
from swarmpulse.swarm.dht.members import Members
from swarmpulse.swarm.dht.replicas import Replicas
from swarmpulse.swarm.dht.report_fetcher import REPORT_REPLICAS, Cursors, Fetched, ReportFetcher
from swarmpulse.swarm.dht.rpc_handlers import RpcHandlers
from swarmpulse.swarm.dht.seeds import Seed, SeedState
from swarmpulse.swarm.dht.stock import StockEntry
from swarmpulse.swarm.dht.stock_keys import StockKeys
from swarmpulse.swarm.dht.storage import install_record_store
from swarmpulse.swarm.protocol.addresses import parse_addresses, peer_id_in
from swarmpulse.swarm.protocol.admission import AdmissionPolicy
from swarmpulse.swarm.protocol.blobs import BlobStore
from swarmpulse.swarm.protocol.records import Kind, Record
from swarmpulse.swarm.protocol.run_key import RunKey
from swarmpulse.swarm.protocol.standings import Standings

CONTROL_REPLICAS = 8  # control records are few and small, and must outlast their writer
_NEIGHBOURS = 8
_SEEDS_TO_WATCH = 2
_CALL_TIMEOUT = 3.0
_POLL_WITHOUT_OWNER = 3.0
_POLL_WITH_OWNER = 60.0
_SWEEP_PERIOD = 10.0


class Service(Protocol):
    """RPC handlers that a sync method adds to the node's own."""

    def handlers(self) -> Mapping[str, Handler]: ...


ServiceT = TypeVar("ServiceT", bound=Service)


class Agent:
    """Holds the services of one DHT process. All of it runs on that process's event loop."""

    def __init__(self, node: DHTNode) -> None:
        self._node = node
        self.p2p = node.p2p
        self._client = node.p2p._client
        self._auth = Auth(node.protocol)
        self._tree = BroadcastTree(node.p2p, self._auth, serves=not node.protocol.client_mode)
        self._replicas = Replicas(node)
        self._record_store = self._tree.record_store
        self._stock = StockKeys(node, self._replicas)
        self._seeds: dict[str, Seed] = {}
        self._handlers = RpcHandlers(node, self._record_store, self._auth)
        self._fetcher = ReportFetcher(node, self._replicas, self._record_store, self._auth)
        self._blobs = BlobService(self._auth, self.ask, self._handlers.knows_coordinator)
        self._members = Members(node, self._auth, self.ask)
        self._services: dict[object, Any] = {}
        self._load = Load()
        self._followed: list[bytes] = []
        self._tasks: dict[object, asyncio.Task[None]] = {}
        self._address_of: dict[PeerID, str] = {}

    async def service(self, kind: Callable[[Auth, Callable[[PeerID], bool]], ServiceT]) -> ServiceT:
        """This process's single service of that `kind`. The first call creates it and registers its handlers.

        `kind` gets the `Auth`, and a function that says whether a caller is one of the run's coordinators.
        """
        if kind not in self._services:
            service = self._services[kind] = kind(self._auth, self._handlers.is_coordinator)
            for name, handler in service.handlers().items():
                await self._add_handler(name, handler)
        return cast(ServiceT, self._services[kind])

    async def require_passes(self, policy: AdmissionPolicy, own_pass: Pass) -> None:
        self._auth.require_passes(policy, own_pass)
        await self._show_credentials()

    async def use_key(self, key: RunKey | None) -> None:
        self._auth.key = key
        if key is not None:
            await self._show_credentials()

    async def is_member(self, peer_id: str) -> bool:
        return await self._members.includes(PeerID.from_base58(peer_id))

    async def revoke(self, invitations: list[str]) -> None:
        self._auth.revoke(invitations)

    async def add_seeds(self, addresses: list[str], check_clock: bool) -> None:
        for address in addresses:
            self._seeds.setdefault(address, seed := Seed(self._node, self._auth, address, check_clock=check_clock))
            self._start(address, seed.keep_connected(lambda: self._load.min_interval))

    async def dial_once(self, addresses: list[str]) -> None:
        if addresses:
            seeds = [Seed(self._node, self._auth, address, check_clock=False) for address in addresses]
            await asyncio.wait([asyncio.create_task(seed.dial()) for seed in seeds], timeout=_CALL_TIMEOUT)

    async def seeds(self) -> dict[str, SeedState]:
        return {address: seed.state for address, seed in self._seeds.items()}

    async def addresses(self) -> list[str]:
        return await self._handlers.addresses()

    async def ping_daemon(self) -> None:
        await self._client.identify()

    async def daemon_address(self) -> object:
        return self._node.p2p.daemon_listen_maddr

    async def neighbours(self) -> list[str]:
        nearest = self._node.protocol.routing_table.get_nearest_neighbors(self._node.node_id, _NEIGHBOURS)
        peers = [peer for _, peer in nearest]
        self._address_of = {peer: address for peer, address in self._address_of.items() if peer in peers}
        await asyncio.gather(*(self._learn_address(peer) for peer in peers if peer not in self._address_of))
        return sorted(self._address_of.values())

    async def ask(self, peer_id: str, call: str, request: Request, timeout: float, attachment: bytes = b"") -> bytes:
        peer = PeerID.from_base58(peer_id)
        if self._is_lost_seed(peer):
            return b""
        try:
            reply = self._client.call_unary_handler(peer, call, self._auth.stamp(request) + attachment)
            return bytes(await asyncio.wait_for(reply, timeout))
        except Exception:  # the peer is down or is a plain hivemind node; the daemon's errors vary
            return b""

    async def post_standings(self, standings: Standings) -> None:
        self._handlers.standings = standings

    async def post_layout(self, layout: Layout) -> None:
        self._handlers.layout = layout

    async def name_operators(self, operators: list[str]) -> None:
        self._handlers.operators = set(operators)

    async def next_question(self, call: str, timeout: float) -> Question | None:
        return await self._handlers.mailboxes[call].take(timeout)

    async def answer(self, call: str, answer: bytes) -> None:
        self._handlers.mailboxes[call].answer(answer)

    async def serve_blobs(self, store: BlobStore, mirror_capacity: int) -> None:
        self._blobs.serve(store, mirror_capacity)
        await self._add_handler(BLOB, self._blobs.answer)  # on clients too: they answer over the connection they opened

    async def fetch_blobs(
        self, source: str, origin: str, digests: list[str], folder: Path, timeout: float
    ) -> list[Outcome]:
        return await self._blobs.fetch(source, origin, digests, folder, timeout)

    async def adopt(self, offer: Offer, keys: list[bytes], contacts: list[str], load: Load, spec_needed: bool) -> None:
        self._handlers.spec_needed = spec_needed
        self._handlers.offer = offer
        self._handlers.coordinators = set(map(PeerID.from_base58, contacts))
        self._load = load
        self._record_store.report_quota = load.reports
        self._tree.max_listeners = load.listeners
        self._replicas.skips_full = load.min_interval > 0
        self._record_store.reserved.update(keys)
        self._record_store.sweep(time.time())  # reports that arrived earlier now count as this run's

    async def publish(self, record: Record, urgent: bool) -> int:
        if record.kind == Kind.REPORT:
            return await self._replicas.store_report(record, REPORT_REPLICAS, self._reachable_coordinators(), urgent)
        self._record_store.offer(record.key, record.raw, time.time())  # wakes the nodes that long-poll us
        seeds = [seed.peer for seed in self._seeds.values() if seed.connected]
        return await self._replicas.store(record, CONTROL_REPLICAS, also=seeds)

    async def fetch_reports(self, keys: list[bytes], cursors: Cursors) -> Fetched:
        fetched = await self._fetcher.fetch(keys, cursors, set(self._reachable_coordinators()))
        cut_off = self._seeds and not self._node.protocol.routing_table.uid_to_peer_id
        fetched.complete &= not cut_off
        return fetched

    async def publish_stock(self, entry: StockEntry) -> None:
        await self._stock.store(entry)

    async def fetch_stock(self, keys: list[bytes]) -> tuple[set[StockEntry], bool]:
        return await self._stock.fetch(keys)

    async def stock_key(self) -> RSAPrivateKey | None:
        return self._stock.signing_key()

    async def fetch_control(self, keys: list[bytes], sources: list[str]) -> list[Record]:
        pulls = [
            asyncio.create_task(self._tree.pull_once(source, keys, _CALL_TIMEOUT)) for source in self._sources(sources)
        ]
        await asyncio.gather(*map(self._read_control, keys))
        if pulls:  # a source with no news holds the call open, so wait only briefly if we have a record already
            await asyncio.wait(pulls, timeout=0.3 if self._tree.expiries(keys)[keys[0]] else _CALL_TIMEOUT)
        return await self.news(dict.fromkeys(keys, 0.0), 0)

    async def follow(self, keys: list[bytes], contacts: list[str]) -> None:
        if keys != self._followed:
            self._followed = keys
            for name in [name for name in self._tasks if isinstance(name, PeerID)]:
                self._tasks.pop(name).cancel()
            self._tree.listening_to.clear()
        for source in self._sources(contacts):
            self._start(source, self._tree.listen_to(source, keys, partial(self._await_return, source)))
        self._start("poll", self._poll())

    async def news(self, known: dict[bytes, float], timeout: float) -> list[Record]:
        return await self._tree.news(known, timeout)

    async def watch_keys(self, keys: list[bytes]) -> None:
        self._record_store.watched = set(keys)

    async def overheard(self, ask_replicas: bool) -> list[Record]:
        store = self._record_store
        if ask_replicas:
            await asyncio.gather(*map(self._read_control, store.watched))
        return [store.overheard.popleft() for _ in range(len(store.overheard))]

    async def resend(self, records: list[Record]) -> None:
        await self._hand_to(self._reachable_coordinators(), records)

    async def _show_credentials(self) -> None:
        """Answer `MEMBER` calls. Clients do too: a node that they dial can ask back over that connection."""
        await self._add_handler(MEMBER, self._auth.guard(self._members.answer))

    async def _hand_to(self, coordinators: list[PeerID], records: list[Record]) -> None:
        if self._auth.may_write:
            await asyncio.gather(*(self._replicas.store_at_all(coordinators, record) for record in records))

    async def _await_return(self, source: PeerID) -> None:
        """Wait for a lost seed. Then resend a coordinator its records: it may have lost them, and can't ask clients."""
        if seed := next((seed for seed in self._seeds.values() if seed.peer == source), None):
            await seed.await_return()
        if source in self._handlers.coordinators and self._replicas.usable(source):
            held = [record for key in self._followed for record in self._record_store.under(key, time.time())]
            await self._hand_to([source], held)

    def _reachable_coordinators(self) -> list[PeerID]:
        return [each for each in self._handlers.coordinators if not self._is_lost_seed(each)]

    def _is_lost_seed(self, peer: PeerID) -> bool:
        """Whether `peer` is a seed that is down. Calls would prolong the daemon's backoff; `Seed` redials it."""
        states = [seed.state for seed in self._seeds.values() if seed.peer == peer]
        lost = bool(states) and all(not state.connected and not state.hopeless for state in states)
        return lost and peer not in self._node.protocol.routing_table

    def _sources(self, peer_ids: list[str]) -> set[PeerID]:
        seeds = [seed.peer for seed in self._seeds.values() if seed.connected][:_SEEDS_TO_WATCH]
        return {*map(PeerID.from_base58, peer_ids), *seeds} - {self._node.peer_id}

    async def _read_control(self, key: bytes) -> None:
        """Copy a key's records from its replicas, and give them those they lack: hivemind re-replicates nothing."""
        found = {entry.raw for entries in await self._replicas.read(key, CONTROL_REPLICAS) for entry in entries or ()}
        for raw in found:
            self._record_store.offer(key, raw, time.time())
        for record in self._record_store.under(key, time.time()):
            if record.raw not in found and self._auth.may_write:
                await self._replicas.store(record, CONTROL_REPLICAS, also=[])

    async def _poll(self) -> None:
        polled_at = time.monotonic()
        while True:
            await asyncio.sleep(max(_POLL_WITHOUT_OWNER, self._load.min_interval * random.uniform(0.5, 1.5)))
            await self._replicas.nearest(self._followed[0], 1)  # keeps the lookup fresh in case the owner goes down
            in_touch = self._handlers.coordinators - {self._node.peer_id} <= self._tree.listening_to
            if not in_touch or time.monotonic() - polled_at > _POLL_WITH_OWNER:
                await asyncio.gather(*map(self._read_control, self._followed))
                polled_at = time.monotonic()

    async def _learn_address(self, peer: PeerID) -> None:
        reply = await self.ask(peer.to_base58(), HELLO, Request(), _CALL_TIMEOUT)
        with contextlib.suppress(ValueError):
            (address,) = parse_addresses(Hello.model_validate_json(reply).address or "", of_peers=True)
            if peer_id_in(address) == peer.to_base58():
                self._address_of[peer] = address

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_PERIOD)
            self._record_store.sweep(time.time())
            self._replicas.sweep()
            handlers = self._client.control._handler_tasks  # hivemind leaks the tasks of cancelled calls
            for call_id in [call_id for call_id, task in handlers.items() if task.done()]:
                del handlers[call_id]

    def _start(self, name: object, work: Coroutine[Any, Any, None]) -> None:
        if name in self._tasks:
            work.close()
        else:
            self._tasks[name] = asyncio.create_task(work)

    async def _add_handler(self, name: str, handler: Handler) -> None:
        handlers = self._client.control.unary_handlers
        if name in handlers:  # from an earlier peer on a user's own DHT
            handlers[name] = handler
        else:
            await self._client.add_unary_handler(name, handler)

    async def run(self, connection: socket.socket) -> None:
        control = self._client.control
        control._pending_calls = LiveCalls(control._pending_calls)  # a user's own DHT does not have it yet
        install_record_store(self._node.protocol, self._record_store)
        handlers = {WATCH: self._tree.answer_watch, CHANGES: self._auth.guard(self._fetcher.answer)}
        handlers |= self._handlers.handlers()
        if not self._node.protocol.client_mode:
            for name, handler in handlers.items():
                await self._add_handler(name, handler)
        self._start("sweep", self._sweep())
        self._start("serve", serve(self, connection))
        daemon_gone = control._read_task
        await asyncio.wait([self._tasks["serve"], daemon_gone], return_when=asyncio.FIRST_COMPLETED)
        for task in self._tasks.values():
            task.cancel()


_running: set[asyncio.Task[None]] = set()


async def start_agent(connection: socket.socket, dht: DHT, node: DHTNode) -> None:
    task = asyncio.create_task(Agent(node).run(connection))
    _running.add(task)
    task.add_done_callback(_running.discard)
