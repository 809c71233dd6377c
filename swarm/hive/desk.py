"""What a node answers when other nodes ask: its run, whether they can be dialled, how they stand, and its model."""

import asyncio
import contextlib
import time

from hivemind.dht.node import DHTNode
from hivemind.p2p import PeerID

from swarmpulse.schemas.calls import (
    DIAL_BACK,
    HELLO,
    LAYOUT,
    LEDGER,
    MAX_OFFERS,
    STANDING,
    DialBack,
    Dialled,
    Hello,
    Layout,
    Offer,
    Request,
    Whose,
)
from swarmpulse.swarm.addresses import most_reachable
from swarmpulse.swarm.hive.gate import Gate, Handler
from swarmpulse.swarm.identity import peer_id_of
from swarmpulse.swarm.records import Kind, encode
from swarmpulse.swarm.shelf import Shelf
from swarmpulse.swarm.standings import Standings
from swarmpulse.swarm.version import VERSION

DIAL_BACK_TIMEOUT = 3.0
LEDGER_TIMEOUT = 10.0
_DIAL_BACKS_AT_ONCE = 32


class Desk:
    def __init__(self, node: DHTNode, shelf: Shelf, gate: Gate) -> None:
        self._node, self._shelf, self._gate = node, shelf, gate
        self._dialling = asyncio.Semaphore(_DIAL_BACKS_AT_ONCE)
        self.offer: Offer | None = None
        self.standings: Standings | None = None
        self.layout: Layout | None = None
        self.coordinators: set[PeerID] = set()
        self._questions: asyncio.Queue[tuple[bytes, asyncio.Future[bytes]]] = asyncio.Queue(maxsize=16)
        self._reply: asyncio.Future[bytes] | None = None

    def handlers(self) -> dict[str, Handler]:
        members = {DIAL_BACK: self._dial_back, STANDING: self._standing, LAYOUT: self._layout, LEDGER: self._ledger}
        return {HELLO: self._hello} | {name: self._gate.guard(handler) for name, handler in members.items()}

    async def next_question(self, answer: bytes, timeout: float) -> bytes | None:
        """The ledger lives in the main process. It hands in its answer to the last question, and gets the next."""
        if self._reply is not None and not self._reply.done():
            self._reply.set_result(answer)
        with contextlib.suppress(TimeoutError):
            question, self._reply = await asyncio.wait_for(self._questions.get(), timeout)
            return question
        return None

    async def addresses(self) -> list[str]:
        with contextlib.suppress(ValueError):  # hivemind's way of saying that there are none
            if not self._node.protocol.client_mode:
                return [str(address) for address in await self._node.get_visible_maddrs(latest=True)]
        return []

    async def _hello(self, request: bytes, caller: PeerID) -> bytes:
        if refusal := self._gate.refusal(Request.model_validate_json(request).admission, caller):
            return encode(Hello(refusal=refusal, version=VERSION, time=time.time()))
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

    async def _layout(self, request: bytes, caller: PeerID) -> bytes:
        return encode(self.layout) if self.layout else b""

    async def _ledger(self, request: bytes, caller: PeerID) -> bytes:
        if caller not in self.coordinators:
            raise PermissionError("only the run's coordinators may ask")
        reply: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        self._questions.put_nowait((request, reply))
        return await asyncio.wait_for(reply, LEDGER_TIMEOUT)
