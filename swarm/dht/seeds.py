"""Dialling the initial peers, one by one, and again whenever they are lost.

The daemon's own bootstrap gives one message for every kind of failure, dies if no seed is up, and never redials.
"""

import asyncio
import contextlib
import re
import socket
from collections.abc import Callable
from typing import NamedTuple

from hivemind.dht.node import DHTNode
from hivemind.dht.protocol import ValidationError
from hivemind.p2p import PeerID
from multiaddr import Multiaddr  # hivemind's own class encodes the Ed25519 ID in a relay address wrongly

from swarmpulse.schemas.calls import HELLO, Hello, Request
from swarmpulse.swarm.dht.auth import Auth
from swarmpulse.swarm.protocol.addresses import peer_id_in
from swarmpulse.swarm.protocol.admission import REFUSALS

_DIAL_TIMEOUT = 10.0
_CHECK_PERIOD = 30.0
_RETRY_PERIOD = 1.0


class SeedState(NamedTuple):
    """Whether an initial peer answers, and if not, why."""

    connected: bool = False
    problem: str | None = None
    hopeless: bool = False
    """Whether retrying cannot help, as with a wrong peer ID or clock, or a refused pass."""


class Seed:
    """An initial peer, which is dialled again whenever it is lost."""

    def __init__(self, node: DHTNode, auth: Auth, address: str, *, check_clock: bool) -> None:
        self._node = node
        self._auth = auth
        self.address = address
        self.peer = PeerID.from_base58(peer_id_in(address))
        self.state = SeedState()
        self._check_clock = check_clock  # only at the join: a peer whose clock jumps later must still get back

    @property
    def connected(self) -> bool:
        return self.state.connected

    async def keep_connected(self, min_interval: Callable[[], float]) -> None:
        while True:
            await self.dial()
            for _ in range(round(max(_CHECK_PERIOD, min_interval()) / _RETRY_PERIOD)):
                await asyncio.sleep(_RETRY_PERIOD)
                if not self.connected or not self._node.protocol.routing_table.uid_to_peer_id:
                    break

    async def await_return(self) -> None:
        """After a failed call: redial the seed now, and return once it answers."""
        await self.dial(in_doubt=True)
        while not self.connected:
            await asyncio.sleep(_RETRY_PERIOD / 10)

    async def dial(self, in_doubt: bool = False) -> None:
        try:
            route = self.address.rsplit("/p2p/", 1)[0]
            if in_doubt or not self.connected:
                await _knock(route)
            await asyncio.wait_for(
                self._node.p2p._client.connect(self.peer, [Multiaddr(route)] if route else []), _DIAL_TIMEOUT
            )
            if await self._node.protocol.call_ping(self.peer, validate=self._check_clock) is None:
                self.state = await self._why_no_answer()
                return
            if not self.connected:
                await self._node.find_nearest_nodes([self._node.node_id])  # meet our neighbours, and they us
            self.state = SeedState(connected=True)
            self._check_clock = False
        except Exception as error:
            if "dial backoff" in str(error):  # the daemon is only refusing to try again so soon
                self.state = self.state._replace(connected=False)
            else:
                self.state = SeedState(False, _explain(error), "mismatch" in str(error) or "local time" in str(error))

    async def _why_no_answer(self) -> SeedState:
        hello = None
        with contextlib.suppress(Exception):  # whatever the daemon or a stranger's reply raises
            call = self._node.p2p._client.call_unary_handler(self.peer, HELLO, self._auth.stamp(Request()))
            hello = Hello.model_validate_json(await asyncio.wait_for(call, _DIAL_TIMEOUT))
        if hello is not None and hello.refusal is not None:
            return SeedState(False, REFUSALS[hello.refusal], hopeless=True)
        if self._auth.policy is not None:
            return SeedState(False, f"it is not a member of the invite-only run {self._auth.policy.run_id}")
        return SeedState(False, "it is not a hivemind DHT node, or runs in client mode. Use another address")


async def _knock(route: str) -> None:
    """Try the TCP port first: each failed dial lengthens the daemon's backoff, up to five minutes."""
    if endpoint := re.fullmatch(r"/(?:ip4|ip6|dns4?|dns6)/([^/]+)/tcp/(\d+)", route):
        _, writer = await asyncio.wait_for(asyncio.open_connection(endpoint[1], int(endpoint[2])), _DIAL_TIMEOUT)
        writer.close()


def _explain(error: Exception) -> str:
    text = str(error)
    if isinstance(error, ValidationError) and (clocks := re.search(r"local: ([\d.]+), peer: ([\d.]+)", text)):
        offset = float(clocks[1]) - float(clocks[2])
        return (
            f"this machine's clock is {abs(offset):.0f} s {'ahead of' if offset > 0 else 'behind'} its clock, and "
            "hivemind allows 3 s. Switch on network time (NTP) on both"
        )
    if isinstance(error, ValidationError):
        return "it cannot call this machine back. Open this machine's port, or add --client_mode"
    if "mismatch" in text:
        return "another peer ID answers at that port. Ask for a fresh join line"
    if isinstance(error, socket.gaierror):
        return "its host name is unknown. Check the spelling, and this machine's connection"
    if "connection refused" in text.lower():
        return "its port is closed. Check that it is running, and that the port is right"
    if "dial to self" in text:
        return "it has our own identity. Give each process its own --state_dir or --identity_path"
    if isinstance(error, TimeoutError) or "timeout" in text or "deadline exceeded" in text:
        return "nothing answers. Check that the machine is on, and that its firewall lets the port through"
    return " ".join(text.split())[:300]
