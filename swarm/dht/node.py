"""A hivemind DHT node in its own process, with the calls that swarmpulse needs. Any thread may make them."""

import contextlib
import shutil
import threading
from collections.abc import Awaitable, Callable
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar, TypeVarTuple

from hivemind.utils.crypto import RSAPrivateKey

from swarmpulse.schemas import steering
from swarmpulse.schemas.calls import (
    DIAL_BACK,
    HELLO,
    LAYOUT,
    LEDGER,
    STANDING,
    STEER,
    DialBack,
    Dialled,
    Hello,
    Layout,
    Offer,
    Request,
    StandingRequest,
)
from swarmpulse.schemas.ledger import Bookmark, Page
from swarmpulse.schemas.report import Connection
from swarmpulse.swarm.control.load import Load
from swarmpulse.swarm.dht.agent import Agent
from swarmpulse.swarm.dht.blob_service import Outcome
from swarmpulse.swarm.dht.fork_safety import make_socket_folder, tied_to_this_process
from swarmpulse.swarm.dht.mailbox import Question
from swarmpulse.swarm.dht.members import keep_streams_among_members
from swarmpulse.swarm.dht.process import DhtProcess, Network
from swarmpulse.swarm.dht.report_fetcher import Cursors, Fetched
from swarmpulse.swarm.dht.rpc_handlers import DIAL_BACK_TIMEOUT, LEDGER_TIMEOUT, STEER_TIMEOUT
from swarmpulse.swarm.dht.seeds import SeedState
from swarmpulse.swarm.dht.state_upload import serve_state_through
from swarmpulse.swarm.dht.stock import StockEntry, StockSigner
from swarmpulse.swarm.protocol.admission import Invitation
from swarmpulse.swarm.protocol.blobs import BlobStore
from swarmpulse.swarm.protocol.records import Record, decode
from swarmpulse.swarm.protocol.run_key import RunKey, with_key
from swarmpulse.swarm.protocol.standings import Standings
from swarmpulse.swarm.runtime.errors import JoinError
from swarmpulse.swarm.runtime.traffic import Traffic

Args = TypeVarTuple("Args")
Result = TypeVar("Result")

_CALL_TIMEOUT = 30.0
_ANSWER_TIMEOUT = 3.0
_holder_of_process_key: list["Node"] = []
_claiming = threading.Lock()


class Node:
    """The handle on a DHT node. Given a user's running `dht` instead of a `network`, it uses that and leaves it up.

    With an `invitation`, it deals only with nodes that were invited to that run. Every call may raise `NodeDown`.
    """

    def __init__(
        self,
        network: Network | None = None,
        *,
        invitation: Invitation | None = None,
        dht: object = None,
        traffic: Traffic | None = None,
    ) -> None:
        self.traffic = traffic or Traffic()
        self.record_traffic = Traffic()
        """The bytes of reports, orders and standings, which `traffic` leaves out."""
        self._network = network
        self._closed = False
        self._changing = threading.Lock()
        self._seeds: list[str] = []
        self._remembered_calls: dict[Callable[..., Awaitable[None]], tuple[object, ...]] = {}
        self.socket_folder = make_socket_folder()
        try:
            self._process = (
                DhtProcess.start(network, self.socket_folder, self.traffic) if network else DhtProcess.attach(dht)
            )
        except BaseException:
            shutil.rmtree(self.socket_folder, ignore_errors=True)
            raise
        self.id: str = self.dht.peer_id.to_base58()
        self.client_mode: bool = self.dht.client_mode
        self.relayed = bool(network and network.relays)
        self.invite_only = invitation is not None
        self.key: RunKey | None = None
        if invitation is not None:
            try:
                self._call_and_remember(Agent.require_passes, invitation.policy, invitation.pass_for(self.id))
            except BaseException:
                self.close()
                raise

    @property
    def dht(self) -> Any:
        """The `hivemind.DHT`. `revive` replaces it, so do not keep a reference."""
        return self._process.dht

    @property
    def connection(self) -> Connection:
        return "client" if self.client_mode else "relayed" if self.relayed else "direct"

    @property
    def alive(self) -> bool:
        """False while the DHT process or its daemon is dead."""
        return not self._process.channel.closed

    @property
    def can_revive(self) -> bool:
        return self._network is not None and not self._closed

    def revive(self) -> None:
        """Start a new process with the same identity and ports, and have it take up what the old one was doing."""
        with self._changing:
            if self._network is None or self._closed:
                return
            self._process.close()
            self._process = DhtProcess.start(self._network, self.socket_folder, self.traffic)
        self.replay_calls()

    def replay_calls(self) -> None:
        """Replay each `_call_and_remember` call. Doing so again is safe, should a revival have failed halfway."""
        for method, args in list(self._remembered_calls.items()):
            self.call(method, *args)

    def answers(self, timeout: float) -> bool:
        """Whether the DHT process and its daemon both respond. A frozen process is still `alive`."""
        try:
            self.call(Agent.ping_daemon, timeout=timeout)
        except JoinError:
            return False
        return True

    def daemon_address(self) -> object:
        """The multiaddr of the daemon's control socket, for `P2P.replicate`."""
        return self.call(Agent.daemon_address)

    @property
    def is_private(self) -> bool:
        """Whether the run's model is for members only."""
        return self.invite_only or self.key is not None

    def use_key(self, key: RunKey | None) -> None:
        """From now on, prove the run key in each call, and refuse calls about the model that do not."""
        self.key = key
        self._call_and_remember(Agent.use_key, key)

    def is_member(self, peer_id: str) -> bool:
        """Whether that node may have our weights, and give us its own."""
        return not self.is_private or self.call(Agent.is_member, peer_id)

    def forking_averagers(self) -> contextlib.AbstractContextManager[None]:
        """Averagers that start in this block die with this process, and in a private run deal only with members."""
        return tied_to_this_process(self.socket_folder, self.traffic, self._prepare_averager)

    def _prepare_averager(self) -> None:
        serve_state_through(self.socket_folder)
        if self.is_private:
            keep_streams_among_members(self.dht)

    def revoke(self, invitations: list[str]) -> None:
        self._call_and_remember(Agent.revoke, invitations)

    def add_seeds(self, addresses: list[str]) -> None:
        """Dial these initial peers in the background, and again whenever they are lost."""
        self._seeds = self._seeds + addresses
        self._remembered_calls[Agent.add_seeds] = self._seeds, False
        self.call(Agent.add_seeds, addresses, True)

    def dial_once(self, addresses: list[str]) -> None:
        """Dial these addresses once, and wait a few seconds at most."""
        self.call(Agent.dial_once, addresses)

    def seeds(self) -> dict[str, SeedState]:
        return self.call(Agent.seeds)

    def addresses(self) -> list[str]:
        """Our visible multiaddrs; none in client mode."""
        return self.call(Agent.addresses)

    def join_addresses(self) -> list[str]:
        """Our `addresses`, each with the run's key."""
        return with_key(self.addresses(), self.key)

    def neighbours(self) -> list[str]:
        """The addresses of a few other swarmpulse nodes."""
        return self.call(Agent.neighbours)

    def hello(self, peer_id: str) -> Hello | None:
        """Ask a node which run it follows. A plain hivemind node gives no answer."""
        return decode(Hello, self.call(Agent.ask, peer_id, HELLO, Request(), _ANSWER_TIMEOUT))

    def dial_back(self, peer_id: str, probe: DialBack) -> str | None:
        """Ask a node to dial us back. Returns the host that it dialled, or None if it did not try."""
        reply = self.call(Agent.ask, peer_id, DIAL_BACK, probe, DIAL_BACK_TIMEOUT + _ANSWER_TIMEOUT)
        dialled = decode(Dialled, reply)
        return dialled.host if dialled else None

    def ask_standing(self, contact: str, peer_id: str) -> bytes:
        """The signed standing of `peer_id` from the coordinator `contact`: unverified, and empty without an answer."""
        answer = self.call(Agent.ask, contact, STANDING, StandingRequest(peer_id=peer_id), _ANSWER_TIMEOUT)
        self.record_traffic.down.add(len(answer))
        return answer

    def post_standings(self, standings: Standings) -> None:
        self.call(Agent.post_standings, standings)

    def ask_ledger(self, contact: str, bookmark: Bookmark) -> Page | None:
        return decode(Page, self.call(Agent.ask, contact, LEDGER, bookmark, LEDGER_TIMEOUT))

    def steer(self, contact: str, order: steering.SentOrder) -> steering.Outcome | None:
        reply = self.call(Agent.ask, contact, STEER, order, STEER_TIMEOUT, timeout=STEER_TIMEOUT + _CALL_TIMEOUT)
        return decode(steering.Outcome, reply)

    def name_operators(self, operators: list[str]) -> None:
        """Set the IDs that may `steer` the run through this node."""
        self._call_and_remember(Agent.name_operators, operators)

    def next_question(self, call: str) -> Question | None:
        """Wait a while for the next `LEDGER` or `STEER` call that comes to us."""
        return self.call(Agent.next_question, call, _CALL_TIMEOUT / 2)

    def answer(self, call: str, answer: bytes) -> None:
        self.call(Agent.answer, call, answer)

    def post_layout(self, layout: Layout) -> None:
        self._call_and_remember(Agent.post_layout, layout)

    def ask_layout(self, contact: str, *, patient: bool = True) -> Layout | None:
        timeout = _CALL_TIMEOUT / 2 if patient else _ANSWER_TIMEOUT
        return decode(Layout, self.call(Agent.ask, contact, LAYOUT, Request(), timeout))

    def serve_blobs(self, store: BlobStore, mirror_capacity: int = 0) -> None:
        """Let members fetch the blobs in `store`. With a `mirror_capacity` in bytes, fetch and cache missing ones."""
        self._call_and_remember(Agent.serve_blobs, store, mirror_capacity)

    def fetch_blobs(self, source: str, origin: str, digests: list[str], folder: Path, timeout: float) -> list[Outcome]:
        """Ask `source` for all these blobs at once, and put those that match their digest into `folder`."""
        return self.call(Agent.fetch_blobs, source, origin, digests, folder, timeout, timeout=timeout + _CALL_TIMEOUT)

    def adopt(self, offer: Offer, keys: list[bytes], contacts: list[str], load: Load, *, spec_needed: bool) -> None:
        """Offer this run to whoever asks, and reserve storage for its `keys`. `contacts` are its coordinators."""
        self._call_and_remember(Agent.adopt, offer, keys, contacts, load, spec_needed)

    def publish(self, record: Record, *, urgent: bool = False, timeout: float = _CALL_TIMEOUT) -> int:
        """Store a record, and return how many other nodes acknowledged it.

        An `urgent` report also goes straight to the coordinator: when a run ends, its replicas are leaving too.
        """
        stored = self.call(Agent.publish, record, urgent, timeout=timeout)
        self.record_traffic.up.add(stored * len(record.raw))
        return stored

    def fetch_reports(self, keys: list[bytes], cursors: Cursors | None = None) -> Fetched:
        """Fetch the reports under `keys`. With the last fetch's `cursors`, few but the new ones are sent."""
        return self.call(Agent.fetch_reports, keys, cursors or {}, timeout=2 * _CALL_TIMEOUT)

    @cached_property
    def stock_signer(self) -> StockSigner:
        """The signer of stock records. Only one node gets the process-wide key: two would overwrite each other."""
        key = self.call(Agent.stock_key)
        if key is None and self._network is not None and not self._has_process_key():
            key = RSAPrivateKey()
        return StockSigner(key)

    def _has_process_key(self) -> bool:
        with _claiming:
            if not any(node is not self and node.can_revive for node in _holder_of_process_key):
                _holder_of_process_key[:] = [self]
            return self in _holder_of_process_key

    def publish_stock(self, entry: StockEntry) -> None:
        self.call(Agent.publish_stock, entry)

    def fetch_stock(self, keys: list[bytes]) -> tuple[set[StockEntry], bool]:
        """The entries under these keys, unverified, and whether they could be read."""
        return self.call(Agent.fetch_stock, keys)

    def fetch_control(self, keys: list[bytes], sources: list[str]) -> list[Record]:
        """The verified records under these keys, from their replicas, our seeds and `sources`."""
        return self.call(Agent.fetch_control, keys, sources)

    def follow(self, keys: list[bytes], contacts: list[str]) -> None:
        """From now on, keep our copies of these control records current. `contacts` are the run's coordinators."""
        self._call_and_remember(Agent.follow, keys, contacts)

    def news(self, known: dict[bytes, float], timeout: float) -> list[Record]:
        """Wait up to `timeout` for control records that expire later than `known` says, and return them."""
        records = self.call(Agent.news, known, timeout, timeout=timeout + _CALL_TIMEOUT)
        self.record_traffic.down.add(sum(len(each.raw) for each in records))
        return records

    def watch_keys(self, keys: list[bytes]) -> None:
        self._call_and_remember(Agent.watch_keys, keys)

    def overheard(self, *, ask_replicas: bool) -> list[Record]:
        """The records that have come under the watched keys since the last call, older ones than ours included."""
        return self.call(Agent.overheard, ask_replicas)

    def resend(self, records: list[Record]) -> None:
        """Send these records to the run's coordinators, which may have lost them."""
        self.call(Agent.resend, records)

    def close(self) -> None:
        with self._changing:
            if not self._closed:
                self._closed = True
                self._process.close()
                shutil.rmtree(self.socket_folder, ignore_errors=True)

    def call(
        self, method: Callable[[Agent, *Args], Awaitable[Result]], *args: *Args, timeout: float = _CALL_TIMEOUT
    ) -> Result:
        """Run a coroutine function on the agent in the DHT process."""
        return self._process.channel.call(method, *args, timeout=timeout)

    def _call_and_remember(self, method: Callable[[Agent, *Args], Awaitable[None]], *args: *Args) -> None:
        """Like `call`, and a revived process gets the last such call of each `method` again."""
        self._remembered_calls[method] = args
        self.call(method, *args)
