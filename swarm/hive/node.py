"""A hivemind DHT node in its own process, with the calls that swarmpulse needs. Any thread may make them."""

import shutil
import socket
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

from hivemind import DHT
from hivemind.dht.routing import DHTID

from swarmpulse.schemas.base import printable
from swarmpulse.schemas.calls import Hello, Offer
from swarmpulse.swarm.errors import ConfigError, JoinError
from swarmpulse.swarm.hive.agent import Fetched, start_agent
from swarmpulse.swarm.hive.channel import Channel
from swarmpulse.swarm.hive.children import kill_family, make_socket_folder, tied_to_this_process
from swarmpulse.swarm.hive.stock import Entry, StockSigner
from swarmpulse.swarm.records import Record

_STARTUP_TIMEOUT = 60.0  # hivemind's 15 s is too little for many laptops
_CALL_TIMEOUT = 30.0


class Node:
    """It listens on `host_maddrs`, or with none runs in client mode. Every call may raise `NodeDown`.

    Given a user's running `dht`, it works inside that instead, and leaves it running.
    """

    def __init__(
        self,
        *,
        dht: object = None,
        identity_path: Path | None = None,
        host_maddrs: Sequence[str] = (),
        announce_maddrs: Sequence[str] = (),
        use_ipfs: bool = False,
        use_auto_relay: bool = False,
        nat_port_map: bool = False,
    ) -> None:
        if dht is not None and not (isinstance(dht, DHT) and dht.is_alive()):
            raise ConfigError(f"dht must be a running hivemind.DHT (made with start=True), not {dht!r:.80}.")
        self._is_ours = dht is None
        self.client_mode: bool = not host_maddrs if dht is None else dht.client_mode
        self.socket_folder = make_socket_folder()
        self._channel: Channel | None = None
        self.dht = dht or DHT(
            start=False,
            client_mode=self.client_mode,
            no_listen=self.client_mode,
            host_maddrs=list(host_maddrs),
            announce_maddrs=list(announce_maddrs) or None,
            identity_path=str(identity_path) if identity_path else None,
            # A restarted node takes its old place, instead of standing twice in others' routing tables.
            node_id=DHTID.generate(source=identity_path.read_bytes()) if identity_path else None,
            use_ipfs=use_ipfs,
            use_auto_relay=use_auto_relay,
            nat_port_map=nat_port_map,
            check_if_identity_free=False,  # the check starts a second daemon, which opens a port on the router
            backoff_rate=1.0,  # otherwise a node that was away for long stays blacklisted for far longer
            startup_timeout=_STARTUP_TIMEOUT,
        )
        try:
            self._start()
        except BaseException:
            self.close()
            raise

    def _start(self) -> None:
        try:
            with tied_to_this_process(self.socket_folder):
                if self._is_ours:
                    self.dht.run_in_background(timeout=_STARTUP_TIMEOUT + 5)
        except Exception as error:
            raise JoinError(f"hivemind's network daemon did not start: {printable(str(error))}") from None
        ours, theirs = socket.socketpair()
        with theirs:
            self.dht.run_coroutine(partial(start_agent, theirs))
        self._channel = Channel(ours)
        self.id: str = self.dht.peer_id.to_base58()

    @property
    def alive(self) -> bool:
        """False once the DHT process or its daemon has died."""
        return self._channel is not None and not self._channel.closed

    def add_seeds(self, addresses: list[str]) -> None:
        """Dial these in the background, and again whenever they are lost."""
        self._call("add_seeds", addresses)

    def call_on(self, addresses: list[str]) -> None:
        """Dial these once, and wait a few seconds at most."""
        self._call("call_on", addresses)

    def seeds(self) -> dict[str, tuple[bool, str | None]]:
        """For each seed, whether it is connected and, once a try has failed, why not."""
        return cast(dict[str, tuple[bool, str | None]], self._call("seeds"))

    def addresses(self) -> list[str]:
        """Our visible multiaddrs; none in client mode."""
        return cast(list[str], self._call("addresses"))

    def neighbours(self) -> list[str]:
        """The addresses of a few other swarmpulse nodes."""
        return cast(list[str], self._call("neighbours"))

    def hello(self, peer_id: str) -> Hello | None:
        """Ask a node which run it follows. A plain hivemind node gives no answer."""
        return cast(Hello | None, self._call("hello", peer_id))

    def adopt(self, offer: Offer, keys: list[bytes]) -> None:
        """Name this run to whoever asks, and always keep room for its keys."""
        self._call("adopt", offer, keys)

    def publish(self, record: Record, *, urgent: bool = False, timeout: float = _CALL_TIMEOUT) -> int:
        """Store a record, and return how many other nodes acknowledged it.

        An `urgent` report also goes straight to the coordinator: when a run ends, its replicas are leaving too.
        """
        return cast(int, self._call("publish", record, urgent, timeout=timeout))

    def fetch_reports(self, keys: list[bytes]) -> Fetched:
        return cast(Fetched, self._call("fetch_reports", keys))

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

    def follow(self, keys: list[bytes], contact: str) -> None:
        """From now on, keep our copies of these control records current."""
        self._call("follow", keys, contact)

    def news(self, known: dict[bytes, float], timeout: float) -> list[Record]:
        """Our copies that expire later than `known` says, as soon as there is one, or none after `timeout`."""
        return cast(list[Record], self._call("news", known, timeout, timeout=timeout + _CALL_TIMEOUT))

    def close(self) -> None:
        if self._channel is not None:
            self._channel.close()
        if self._is_ours and self.dht.pid is not None:
            if self._channel is not None:
                self.dht.shutdown()
            kill_family(self.dht.pid)
            self.dht.join()
        shutil.rmtree(self.socket_folder, ignore_errors=True)

    def _call(self, method: str, *args: object, timeout: float = _CALL_TIMEOUT) -> Any:
        assert self._channel is not None
        return self._channel.call(method, *args, timeout=timeout)
