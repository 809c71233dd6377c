"""What a node answers when other nodes ask: which run it follows, whether they can be dialled, and how they stand."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable

from hivemind.dht.node import DHTNode
from hivemind.p2p import PeerID

from swarmpulse.schemas.calls import DIAL_BACK, HELLO, MAX_OFFERS, STANDING, DialBack, Dialled, Hello, Offer, Whose
from swarmpulse.swarm.addresses import most_reachable
from swarmpulse.swarm.identity import peer_id_of
from swarmpulse.swarm.records import Kind, encode
from swarmpulse.swarm.shelf import Shelf
from swarmpulse.swarm.standings import Standings
from swarmpulse.swarm.version import VERSION

DIAL_BACK_TIMEOUT = 3.0
_DIAL_BACKS_AT_ONCE = 32


class Desk:
    def __init__(self, node: DHTNode, shelf: Shelf) -> None:
        self._node, self._shelf = node, shelf
        self._dialling = asyncio.Semaphore(_DIAL_BACKS_AT_ONCE)
        self.offer: Offer | None = None
        self.standings: Standings | None = None

    def handlers(self) -> dict[str, Callable[[bytes, PeerID], Awaitable[bytes]]]:
        return {HELLO: self._hello, DIAL_BACK: self._dial_back, STANDING: self._standing}

    async def addresses(self) -> list[str]:
        with contextlib.suppress(ValueError):  # hivemind's way of saying that there are none
            if not self._node.protocol.client_mode:
                return [str(address) for address in await self._node.get_visible_maddrs(latest=True)]
        return []

    async def _hello(self, request: bytes, caller: PeerID) -> bytes:
        addresses = await self.addresses()
        hello = Hello(
            offers=[self.offer] if self.offer else self._runs_on_shelf(),
            address=most_reachable(addresses) if addresses else None,
            version=VERSION,
            time=time.time(),
        )
        return encode(hello)

    def _runs_on_shelf(self) -> list[Offer]:
        specs = sorted((each for each in self._shelf if each.kind == Kind.SPEC), key=lambda each: -each.expires_at)
        offers = []
        for spec in specs[:MAX_OFFERS]:
            with contextlib.suppress(ValueError):
                offers.append(Offer(run_id=spec.run_id, owner=peer_id_of(spec.signer)))
        return offers

    async def _dial_back(self, request: bytes, caller: PeerID) -> bytes:
        """Only the address that the call came from is dialled, and the caller is not told how that went.

        It knows from whether its token arrives. So nobody can use us to reach or to scan another machine.
        """
        wish = DialBack.model_validate_json(request)
        seen = [
            str(each) for peer in await self._node.p2p.list_peers() if peer.peer_id == caller for each in peer.addrs
        ]
        hosts = [each.split("/")[2] for each in seen if each.startswith("/ip") and "/p2p-circuit" not in each]
        if not hosts or self._dialling.locked():
            return encode(Dialled())
        async with self._dialling:
            with contextlib.suppress(OSError):  # a timeout is one
                _, writer = await asyncio.wait_for(asyncio.open_connection(hosts[0], wish.port), DIAL_BACK_TIMEOUT)
                writer.write(wish.token.encode())
                writer.close()
                await writer.wait_closed()
        return encode(Dialled(host=hosts[0]))

    async def _standing(self, request: bytes, caller: PeerID) -> bytes:
        peer_id = Whose.model_validate_json(request).peer_id
        return self.standings.seal_for(peer_id, time.time()) if self.standings else b""
