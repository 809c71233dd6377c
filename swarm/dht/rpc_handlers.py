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
    PROTOCOL,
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
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.schemas.steering import Outcome
from swarmpulse.swarm.dht.auth import Auth, Handler
from swarmpulse.swarm.dht.mailbox import Mailbox, Question
from swarmpulse.swarm.protocol.addresses import most_reachable
from swarmpulse.swarm.protocol.identity import peer_id_of
from swarmpulse.swarm.protocol.record_store import RecordStore
from swarmpulse.swarm.protocol.records import Kind, Record, Rejected, encode
from swarmpulse.swarm.protocol.specs import open_spec
from swarmpulse.swarm.protocol.standings import Standings
from swarmpulse.swarm.runtime.version import VERSION

DIAL_BACK_TIMEOUT = 3.0
LEDGER_TIMEOUT = 10.0
STEER_TIMEOUT = 150.0
_DIAL_BACKS_AT_ONCE = 32


class RpcHandlers:
    """Answers the small calls, from facts that the main process has posted."""

    def __init__(self, node: DHTNode, record_store: RecordStore, auth: Auth) -> None:
        self._node = node
        self._record_store = record_store
        self._auth = auth
        self._dialling = asyncio.Semaphore(_DIAL_BACKS_AT_ONCE)
        self.offer: Offer | None = None
        self.spec_needed = False
        self.standings: Standings | None = None
        self.layout: Layout | None = None
        self.coordinators: set[PeerID] = set()
        self.operators: set[str] = set()
        self.mailboxes = {LEDGER: Mailbox(LEDGER_TIMEOUT), STEER: Mailbox(STEER_TIMEOUT)}

    def handlers(self) -> dict[str, Handler]:
        members = {DIAL_BACK: self._dial_back, STANDING: self._standing, LAYOUT: self._layout, LEDGER: self._ledger}
        members[STEER] = self._steer
        return {HELLO: self._hello} | {name: self._auth.guard(handler) for name, handler in members.items()}

    def is_coordinator(self, caller: PeerID) -> bool:
        return caller in self.coordinators

    def knows_coordinator(self, contact: str) -> bool:
        """Whether that node coordinates our run or, if we follow none, a run that was published here."""
        if self.offer is not None:
            return self.is_coordinator(PeerID.from_base58(contact))
        return any(
            spec is not None and contact in (spec.contact or run.owner, *spec.standbys)
            for run, spec in self._stored_runs()
        )

    async def addresses(self) -> list[str]:
        with contextlib.suppress(ValueError):  # hivemind's way of saying that there are none
            if not self._node.protocol.client_mode:
                return [str(address) for address in await self._node.get_visible_maddrs(latest=True)]
        return []

    async def _hello(self, request: bytes, caller: PeerID) -> bytes:
        if refusal := self._auth.refusal(Request.model_validate_json(request).admission, caller):
            return encode(Hello(protocol=PROTOCOL, refusal=refusal, version=VERSION, time=time.time()))
        addresses = await self.addresses()
        runs = (
            {self.offer: self.spec_needed}
            if self.offer
            else {run: spec is not None and spec.task.coordinator_steps for run, spec in self._stored_runs()}
        )
        hello = Hello(
            protocol=PROTOCOL,
            runs=list(runs),
            spec_needed=[run for run, is_needed in runs.items() if is_needed],
            address=most_reachable(addresses) if addresses else None,
            version=VERSION,
            time=time.time(),
        )
        return encode(hello)

    def _stored_runs(self) -> list[tuple[Offer, RunSpec | None]]:
        """The runs whose specs this node stores, most recently published first, each with its spec if readable."""
        specs = [each for each in self._record_store if each.kind == Kind.SPEC]
        runs = []
        for spec in sorted(specs, key=lambda each: -each.expires_at)[:MAX_OFFERS]:
            with contextlib.suppress(ValueError):
                runs.append((Offer(run_id=spec.run_id, owner=peer_id_of(spec.signer)), _readable(spec)))
        return runs

    async def _dial_back(self, request: bytes, caller: PeerID) -> bytes:
        """Send the caller's token to its port, only at the address that it called from, and never say how that went.

        The caller can tell from whether the token arrives. So nobody can use us to reach or scan another machine.
        """
        probe = DialBack.model_validate_json(request)
        seen = [
            str(each) for peer in await self._node.p2p.list_peers() if peer.peer_id == caller for each in peer.addrs
        ]
        hosts = [each.split("/")[2] for each in seen if each.startswith("/ip") and "/p2p-circuit" not in each]
        if not hosts or self._dialling.locked():
            return encode(Dialled())
        async with self._dialling:
            with contextlib.suppress(OSError):  # a timeout is one
                _, writer = await asyncio.wait_for(asyncio.open_connection(hosts[0], probe.port), DIAL_BACK_TIMEOUT)
                writer.write(probe.token.encode())
                writer.close()
                await writer.wait_closed()
        return encode(Dialled(host=hosts[0]))

    async def _standing(self, request: bytes, caller: PeerID) -> bytes:
        peer_id = StandingRequest.model_validate_json(request).peer_id
        return self.standings.sign_for(peer_id, time.time()) if self.standings else b""

    async def _layout(self, request: bytes, caller: PeerID) -> bytes:
        return encode(self.layout) if self.layout else b""

    async def _ledger(self, request: bytes, caller: PeerID) -> bytes:
        if caller not in self.coordinators:
            raise PermissionError("only the run's coordinators may ask")
        return await self.mailboxes[LEDGER].ask(Question(caller.to_base58(), request))

    async def _steer(self, request: bytes, caller: PeerID) -> bytes:
        """Pass on an operator's order. libp2p has authenticated the caller, so it needs no signature or nonce."""
        if caller.to_base58() not in self.operators:
            return encode(Outcome(authorised=False))
        return await self.mailboxes[STEER].ask(Question(caller.to_base58(), request))


def _readable(spec: Record) -> RunSpec | None:
    with contextlib.suppress(Rejected):
        return open_spec(spec)
    return None
