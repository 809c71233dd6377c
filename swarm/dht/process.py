"""Starting and ending a DHT process with our agent inside."""

import multiprocessing
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

from hivemind import DHT
from hivemind.dht.routing import DHTID
from hivemind.utils import MPFuture

from swarmpulse.swarm.dht.agent import start_agent
from swarmpulse.swarm.dht.channel import Channel
from swarmpulse.swarm.dht.fork_safety import kill_family, tied_to_this_process
from swarmpulse.swarm.runtime.errors import ConfigError, JoinError, gist
from swarmpulse.swarm.runtime.traffic import Traffic

_STARTUP_TIMEOUT = 60.0  # hivemind's 15 s is too little for many laptops


@dataclass(frozen=True)
class Network:
    """A node's network settings. With neither `host_maddrs` nor `relays` it runs in client mode."""

    identity_path: Path | None = None
    host_maddrs: Sequence[str] = ()
    announce_maddrs: Sequence[str] = ()
    relays: Sequence[str] = ()
    """Nodes through which to be reached, because we cannot be dialled."""
    serves_as_relay: bool = False
    use_ipfs: bool = False
    use_auto_relay: bool = False
    nat_port_map: bool = False


class DhtProcess:
    """A running hivemind DHT with our agent inside, and the channel to that agent."""

    def __init__(self, dht: DHT, *, ours: bool) -> None:
        self.dht = dht
        self._ours = ours
        near, far = socket.socketpair()
        with far:
            dht.run_coroutine(partial(start_agent, far))
        self.channel = Channel(near)

    @classmethod
    def attach(cls, dht: object) -> Self:
        if not (isinstance(dht, DHT) and dht.is_alive()):
            raise ConfigError(f"dht must be a running hivemind.DHT (made with start=True), not {dht!r:.80}.")
        return cls(dht, ours=False)

    @classmethod
    def start(cls, network: Network, socket_folder: Path, traffic: Traffic) -> Self:
        key = network.identity_path
        dht = DHT(
            start=False,
            client_mode=not network.host_maddrs,
            no_listen=not network.host_maddrs,
            host_maddrs=list(network.host_maddrs),
            announce_maddrs=list(network.announce_maddrs) or None,
            identity_path=str(key) if key else None,
            # A restarted node keeps its DHT ID, so that it does not appear twice in others' routing tables.
            node_id=DHTID.generate(source=key.read_bytes()) if key else None,
            use_ipfs=network.use_ipfs,
            use_auto_relay=network.use_auto_relay,
            trusted_relays=list(network.relays) or None,
            # Left to itself, the daemon relays, or looks for a relay, only after several public nodes have judged it.
            force_reachability="private" if network.relays else "public" if network.serves_as_relay else None,
            nat_port_map=network.nat_port_map,
            check_if_identity_free=False,  # the check starts a second daemon, which opens a port on the router
            backoff_rate=1.0,  # otherwise a node that was away for long stays blacklisted for far longer
            startup_timeout=_STARTUP_TIMEOUT,
        )
        try:
            with tied_to_this_process(socket_folder, traffic):
                dht.run_in_background(timeout=_STARTUP_TIMEOUT + 5)
            return cls(dht, ours=True)
        except BaseException as error:
            _kill(dht)
            if isinstance(error, Exception):
                raise JoinError(f"hivemind's network daemon cannot run on this machine: {gist(error)}") from None
            raise

    def close(self) -> None:
        healthy = not self.channel.closed
        self.channel.close()
        if self._ours:
            if healthy:
                self.dht.shutdown()
            _kill(self.dht)


def _kill(dht: DHT) -> None:
    dht._outer_pipe.close()  # whoever still holds this DHT gets an error instead of a wait
    if dht.pid is not None:
        kill_family(dht.pid)
        dht.join()
        if dht.exitcode:
            forget_dead_lock()


def forget_dead_lock() -> None:
    """Replace the lock that all of hivemind's processes share, since a killed one may have held it."""
    MPFuture._update_lock = multiprocessing.Lock()
