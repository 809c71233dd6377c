"""Restricts hivemind's averagers to exchanging tensors with a run's members.

Their calls have no field for a key or a pass, and their names are no secret: libp2p lists them to anybody. So before a
stream opens, in either direction, the averager's own node asks the other for its credentials.
"""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from hivemind import DHT
from hivemind.dht.node import DHTNode
from hivemind.p2p import P2P, P2PHandlerError, PeerID

from swarmpulse.schemas.calls import MEMBER, Request
from swarmpulse.swarm.dht.auth import Auth
from swarmpulse.swarm.protocol.records import decode

_TIMEOUT = 15.0
_REMEMBERED = 4096


class Members:
    """Checks other nodes' membership. It caches credentials and not verdicts, since an invitation can be revoked."""

    def __init__(self, node: DHTNode, auth: Auth, ask: Callable[[str, str, Request, float], Awaitable[bytes]]) -> None:
        self._auth = auth
        self._ask = ask
        self._own_id = node.peer_id
        self._shown: dict[PeerID, Request] = {}
        node.swarmpulse_members = self  # an averager's calls get the node, and nothing else

    async def answer(self, request: bytes, caller: PeerID) -> bytes:
        return self._auth.stamp(Request())

    async def includes(self, peer: PeerID) -> bool:
        """Whether `peer` is a member of a private run. A revived process admits nobody until it has a key or policy."""
        if self._auth.key is None and self._auth.policy is None:
            return False
        if peer == self._own_id or self._has_shown_enough(peer):
            return True
        if shown := decode(Request, await self._ask(peer.to_base58(), MEMBER, Request(), _TIMEOUT)):
            self._shown[peer] = shown
        if len(self._shown) > _REMEMBERED:
            del self._shown[next(iter(self._shown))]
        return self._has_shown_enough(peer)

    def _has_shown_enough(self, peer: PeerID) -> bool:
        return peer in self._shown and self._auth.is_member(self._shown[peer], peer)


def keep_streams_among_members(dht: DHT) -> None:
    """In an averager's process, refuse streams with non-members. That covers matchmaking, averaging and downloads."""
    add_handler = P2P.add_binary_stream_handler
    open_stream = P2P.call_binary_stream_handler

    async def is_member(peer: PeerID) -> bool:
        return bool(await dht.run_coroutine(partial(_includes, peer), return_future=True))

    async def add_guarded_handler(p2p: P2P, name: str, handler: Any, balanced: bool = False) -> None:
        async def guarded(stream: Any, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            if await is_member(stream.peer_id):
                await handler(stream, reader, writer)
            else:
                writer.close()

        await add_handler(p2p, name, guarded, balanced)

    async def open_guarded_stream(p2p: P2P, peer: PeerID, name: str) -> Any:
        if not await is_member(peer):
            raise P2PHandlerError(f"{peer} has not shown that it is a member of the run")
        return await open_stream(p2p, peer, name)

    P2P.add_binary_stream_handler = add_guarded_handler
    P2P.call_binary_stream_handler = open_guarded_stream


async def _includes(peer: PeerID, dht: DHT, node: DHTNode) -> bool:
    members: Members = node.swarmpulse_members
    return await members.includes(peer)
