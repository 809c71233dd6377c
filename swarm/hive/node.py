"""A hivemind DHT node in its own process, with the calls that swarmpulse needs. Any thread may make them."""

import contextlib
import shutil
import threading
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from swarmpulse.schemas.calls import (
    DIAL_BACK,
    HELLO,
    LAYOUT,
    LEDGER,
    STANDING,
    DialBack,
    Dialled,
    Hello,
    Layout,
    Offer,
    Request,
    Whose,
)
from swarmpulse.schemas.ledger import Bookmark, Page
from swarmpulse.swarm.admission import Invitation
from swarmpulse.swarm.core.load import Load
from swarmpulse.swarm.errors import JoinError
from swarmpulse.swarm.hive.children import make_socket_folder
from swarmpulse.swarm.hive.desk import DIAL_BACK_TIMEOUT, LEDGER_TIMEOUT
from swarmpulse.swarm.hive.gathering import Cursors, Fetched
from swarmpulse.swarm.hive.process import DhtProcess, Network
from swarmpulse.swarm.hive.seeds import SeedState
from swarmpulse.swarm.hive.stock import Entry, StockSigner
from swarmpulse.swarm.records import Record
from swarmpulse.swarm.standings import Standings

_CALL_TIMEOUT = 30.0
_ANSWER_TIMEOUT = 3.0


class Node:
    """Given a user's running `dht` instead of a `network`, it works inside that, and leaves it running.

    With an `invitation`, it deals only with nodes that were invited to that run. Every call may raise `NodeDown`.
    """

    def __init__(
        self, network: Network | None = None, *, invitation: Invitation | None = None, dht: object = None
    ) -> None:
        self._network, self._closed, self._changing = network, False, threading.Lock()
        self._seeds: list[str] = []
        self._to_repeat: dict[str, tuple[object, ...]] = {}
        self.socket_folder = make_socket_folder()
        try:
            self._process = DhtProcess.start(network, self.socket_folder) if network else DhtProcess.attach(dht)
        except BaseException:
            shutil.rmtree(self.socket_folder, ignore_errors=True)
            raise
        self.id: str = self.dht.peer_id.to_base58()
        self.client_mode: bool = self.dht.client_mode
        self.relayed = bool(network and network.relays)
        self.invite_only = invitation is not None
        if invitation is not None:
            self._lasting("shut_gate", invitation.door, invitation.pass_for(self.id))

    @property
    def dht(self) -> Any:
        """Another object after `revive`."""
        return self._process.dht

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
            self._process = DhtProcess.start(self._network, self.socket_folder)
        for method, args in list(self._to_repeat.items()):
            self._call(method, *args)

    def answers(self, timeout: float) -> bool:
        """Whether the process and its daemon both do. A frozen one is still `alive`."""
        try:
            self._call("ping_daemon", timeout=timeout)
        except JoinError:
            return False
        return True

    def revoke(self, invitations: list[str]) -> None:
        self._lasting("revoke", invitations)

    def add_seeds(self, addresses: list[str]) -> None:
        """Dial these in the background, and again whenever they are lost."""
        self._seeds = self._seeds + addresses
        self._to_repeat["add_seeds"] = self._seeds, False
        self._call("add_seeds", addresses, True)

    def call_on(self, addresses: list[str]) -> None:
        """Dial these once, and wait a few seconds at most."""
        self._call("call_on", addresses)

    def seeds(self) -> dict[str, SeedState]:
        return cast(dict[str, SeedState], self._call("seeds"))

    def addresses(self) -> list[str]:
        """Our visible multiaddrs; none in client mode."""
        return cast(list[str], self._call("addresses"))

    def neighbours(self) -> list[str]:
        """The addresses of a few other swarmpulse nodes."""
        return cast(list[str], self._call("neighbours"))

    def hello(self, peer_id: str) -> Hello | None:
        """Ask a node which run it follows. A plain hivemind node gives no answer."""
        with contextlib.suppress(ValueError):
            return Hello.model_validate_json(self._call("ask", peer_id, HELLO, Request(), _ANSWER_TIMEOUT))
        return None

    def dial_back(self, peer_id: str, wish: DialBack) -> str | None:
        """The address at which that node tried to reach us, if it did try."""
        reply = self._call("ask", peer_id, DIAL_BACK, wish, DIAL_BACK_TIMEOUT + _ANSWER_TIMEOUT)
        with contextlib.suppress(ValueError):
            return Dialled.model_validate_json(reply).host
        return None

    def ask_standing(self, contact: str, peer_id: str) -> bytes:
        """Unverified, and empty if the coordinator did not answer."""
        return cast(bytes, self._call("ask", contact, STANDING, Whose(peer_id=peer_id), _ANSWER_TIMEOUT))

    def post_standings(self, standings: Standings) -> None:
        self._call("post_standings", standings)

    def ask_ledger(self, contact: str, bookmark: Bookmark) -> Page | None:
        with contextlib.suppress(ValueError):
            return Page.model_validate_json(self._call("ask", contact, LEDGER, bookmark, LEDGER_TIMEOUT))
        return None

    def next_question(self, answer: bytes) -> bytes | None:
        """Answer the last `ask_ledger` that came to us, and wait a while for the next."""
        return cast(bytes | None, self._call("next_question", answer, _CALL_TIMEOUT / 2))

    def post_layout(self, layout: Layout) -> None:
        self._lasting("post_layout", layout)

    def ask_layout(self, contact: str) -> Layout | None:
        with contextlib.suppress(ValueError):
            return Layout.model_validate_json(self._call("ask", contact, LAYOUT, Request(), _CALL_TIMEOUT / 2))
        return None

    def download_weights(self, contact: str, layout: Layout, path: Path, timeout: float) -> tuple[int, str]:
        """Write a peer's weights to `path`, and return their step and fingerprint. It keeps the node busy."""
        return cast(tuple[int, str], self._call("download_weights", contact, layout, path, timeout=timeout))

    def adopt(self, offer: Offer, keys: list[bytes], contacts: list[str], load: Load) -> None:
        """Name this run to whoever asks, and always keep room for its keys. `contacts` are its coordinators."""
        self._lasting("adopt", offer, keys, contacts, load)

    def publish(self, record: Record, *, urgent: bool = False, timeout: float = _CALL_TIMEOUT) -> int:
        """Store a record, and return how many other nodes acknowledged it.

        An `urgent` report also goes straight to the coordinator: when a run ends, its replicas are leaving too.
        """
        return cast(int, self._call("publish", record, urgent, timeout=timeout))

    def fetch_reports(self, keys: list[bytes], cursors: Cursors | None = None) -> Fetched:
        """With the `cursors` of the last fetch, little but what is new."""
        return cast(Fetched, self._call("fetch_reports", keys, cursors or {}, timeout=2 * _CALL_TIMEOUT))

    @cached_property
    def stock_signer(self) -> StockSigner:
        return StockSigner(self._call("stock_key"))

    def publish_stock(self, entry: Entry) -> None:
        self._call("publish_stock", entry)

    def fetch_stock(self, keys: list[bytes]) -> tuple[set[Entry], bool]:
        """The entries under these keys, unverified, and whether they could be read."""
        return cast(tuple[set[Entry], bool], self._call("fetch_stock", keys))

    def fetch_control(self, keys: list[bytes], sources: list[str]) -> list[Record]:
        """The verified records under these keys, from their replicas, our seeds and `sources`."""
        return cast(list[Record], self._call("fetch_control", keys, sources))

    def follow(self, keys: list[bytes], contacts: list[str]) -> None:
        """From now on, keep our copies of these control records current. `contacts` are the run's coordinators."""
        self._lasting("follow", keys, contacts)

    def news(self, known: dict[bytes, float], timeout: float) -> list[Record]:
        """Our copies that expire later than `known` says, as soon as there is one, or none after `timeout`."""
        return cast(list[Record], self._call("news", known, timeout, timeout=timeout + _CALL_TIMEOUT))

    def close(self) -> None:
        with self._changing:
            if not self._closed:
                self._closed = True
                self._process.close()
                shutil.rmtree(self.socket_folder, ignore_errors=True)

    def _lasting(self, method: str, *args: object) -> None:
        """A call that a revived process gets again."""
        self._to_repeat[method] = args
        self._call(method, *args)

    def _call(self, method: str, *args: object, timeout: float = _CALL_TIMEOUT) -> Any:
        return self._process.channel.call(method, *args, timeout=timeout)
