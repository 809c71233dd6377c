"""Who may call. Calls about the model need the run's key, if it has one.

In an invite-only run, every DHT call and every answer carries a pass, in the fields of hivemind's authorizer.

A serving node's authorizer is not told who is calling, so hivemind's own has each call signed with RSA, and needs
clocks that agree. We check the pass where the caller is known instead: libp2p has already proved its peer ID.
"""

import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, TypeAlias

from hivemind.dht.protocol import DHTProtocol
from hivemind.p2p import PeerID
from hivemind.proto import dht_pb2
from hivemind.utils.auth import AuthorizerBase, AuthRole, AuthRPCWrapper

from swarmpulse.schemas.admission import Pass
from swarmpulse.schemas.calls import Refusal, Request
from swarmpulse.swarm.protocol.admission import AdmissionPolicy
from swarmpulse.swarm.protocol.records import decode, encode
from swarmpulse.swarm.protocol.run_key import RunKey

Caller: TypeAlias = PeerID
Handler = Callable[[bytes, Caller], Awaitable[bytes]]

_CALLS = {
    "DHTProtocol.rpc_ping": (dht_pb2.PingRequest, dht_pb2.PingResponse),
    "DHTProtocol.rpc_store": (dht_pb2.StoreRequest, dht_pb2.StoreResponse),
    "DHTProtocol.rpc_find": (dht_pb2.FindRequest, dht_pb2.FindResponse),
}
_MAX_PASS_SIZE = 2048


class Auth:
    """Checks callers' and callees' credentials. It admits everyone until `require_passes` is called or `key` is set."""

    def __init__(self, protocol: DHTProtocol) -> None:
        self._protocol = protocol
        self.policy: AdmissionPolicy | None = None
        self.own_pass: Pass | None = None
        self.key: RunKey | None = None

    @property
    def may_write(self) -> bool:
        return self.own_pass is None or not self.own_pass.grant.observer

    def require_passes(self, policy: AdmissionPolicy, own_pass: Pass) -> None:
        self.policy = policy
        self.own_pass = own_pass
        protocol = self._protocol
        token = encode(own_pass)
        protocol.get_stub = partial(self._stub, protocol.get_stub, token)
        handlers = protocol.p2p._client.control.unary_handlers
        for name, (request_type, response_type) in () if protocol.client_mode else _CALLS.items():
            stamp = response_type()
            stamp.auth.service_access_token.signature = token
            handlers[name] = partial(self._serve, handlers[name], request_type, stamp.SerializeToString())

    def revoke(self, invitations: list[str]) -> None:
        if self.policy is not None:
            self.policy = replace(self.policy, revoked=frozenset(invitations))

    def stamp(self, request: Request) -> bytes:
        proof = self.key and self.key.proof_for(self._protocol.p2p.peer_id.to_base58())
        return encode(request.model_copy(update={"admission": self.own_pass, "key_proof": proof}))

    def refusal(self, shown: Pass | None, caller: PeerID, *, writing: bool = False) -> Refusal | None:
        return self.policy.refusal(shown, caller.to_base58(), time.time(), writing=writing) if self.policy else None

    def is_member(self, shown: Request, peer: PeerID) -> bool:
        """Whether the credentials in `shown` entitle `peer` to the weights and the data. An observer's do not."""
        has_key = self.key is None or self.key.admits(shown.key_proof, peer.to_base58())
        return has_key and self.refusal(shown.admission, peer, writing=True) is None

    def admit_member(self, request: Request, caller: PeerID) -> None:
        if not self.is_member(request, caller):
            raise PermissionError("only the run's members may ask")

    def guard(self, handler: Handler) -> Handler:
        """Wrap a handler so that it demands a valid pass. An observer's will do, as these calls only read."""

        async def guarded(request: bytes, caller: PeerID) -> bytes:
            if self.policy and (refusal := self.refusal(Request.model_validate_json(request).admission, caller)):
                raise PermissionError(refusal)
            return await handler(request, caller)

        return guarded

    async def _serve(self, handler: Handler, request_type: Any, stamp: bytes, raw: bytes, caller: PeerID) -> bytes:
        request = request_type.FromString(raw)
        # A node that gives its ID enters routing tables, and would then hold others' records.
        writing = request_type is dht_pb2.StoreRequest or bool(request.peer.node_id)
        if refusal := self.refusal(_pass_in(request.auth.client_access_token.signature), caller, writing=writing):
            raise PermissionError(refusal)
        return await handler(raw, caller) + stamp  # protobuf merges messages that follow each other

    def _stub(self, get_stub: Callable[[PeerID], Any], token: bytes, peer: PeerID) -> AuthRPCWrapper:
        return AuthRPCWrapper(get_stub(peer), AuthRole.CLIENT, _Caller(self, token, peer))


class _Caller(AuthorizerBase):
    def __init__(self, auth: Auth, token: bytes, callee: PeerID) -> None:
        self._auth = auth
        self._token = token
        self._callee = callee

    async def sign_request(self, request: Any, service_public_key: object) -> None:
        request.auth.client_access_token.signature = self._token

    async def validate_response(self, response: Any, request: Any) -> bool:
        shown = _pass_in(response.auth.service_access_token.signature)
        return self._auth.refusal(shown, self._callee, writing=True) is None

    async def validate_request(self, request: Any) -> bool:
        return False  # unused: `Auth._serve` checks incoming requests

    async def sign_response(self, response: Any, request: Any) -> None:
        pass


def _pass_in(token: bytes) -> Pass | None:
    return _parse(token) if len(token) <= _MAX_PASS_SIZE else None


@lru_cache(maxsize=2**14)
def _parse(token: bytes) -> Pass | None:
    return decode(Pass, token)
