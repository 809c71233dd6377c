"""The calls that peers and standbys make to a coordinator's `RoundService`."""

from typing import TYPE_CHECKING

from swarmpulse.schemas.calls import DEAL, ROUND, UPLOAD
from swarmpulse.schemas.rounds import Deal, DealRequest, RoundPoll, RoundState, UploadPart, UploadState
from swarmpulse.swarm.dht.agent import Agent
from swarmpulse.swarm.protocol.records import decode

if TYPE_CHECKING:
    from swarmpulse.swarm.dht.node import Node

LONG_POLL = 4.0  # seconds for which a coordinator holds back an answer that has no news
_POLL_TIMEOUT = LONG_POLL + 11  # the answer may queue behind blobs on a slow link
_SLACK = 30.0


def poll_round(node: "Node", contact: str, poll: RoundPoll, timeout: float = _POLL_TIMEOUT) -> RoundState | None:
    """Ask a coordinator for its `RoundState`. Returns None if it does not answer."""
    return decode(RoundState, node.call(Agent.ask, contact, ROUND, poll, timeout))


def ask_for_deal(node: "Node", contact: str, request: DealRequest, timeout: float = _POLL_TIMEOUT) -> Deal | None:
    return decode(Deal, node.call(Agent.ask, contact, DEAL, request, timeout))


def upload_part(node: "Node", contact: str, part: UploadPart, content: bytes, timeout: float) -> UploadState | None:
    reply = node.call(Agent.ask, contact, UPLOAD, part, timeout, b"\n" + content, timeout=timeout + _SLACK)
    return decode(UploadState, reply)
