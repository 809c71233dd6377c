"""The main process's calls for sparse rounds: a coordinator's to its own service, and anyone's to a coordinator."""

import contextlib
from typing import TYPE_CHECKING

from swarmpulse.schemas.calls import DEAL, ROUND, UPLOAD
from swarmpulse.schemas.chain import Spans
from swarmpulse.schemas.rounds import Deal, DealRequest, RoundPoll, RoundState, UploadPart, UploadState
from swarmpulse.schemas.status import OpenRound
from swarmpulse.swarm.dht.agent import Agent
from swarmpulse.swarm.rounds.coordinator.service import HOLD, REPLICATION_TIMEOUT, Inbox, RoundFacts, Taken

if TYPE_CHECKING:
    from swarmpulse.swarm.dht.node import Node

_POLL_TIMEOUT = HOLD + 11  # the answer may queue behind blobs on a slow link
_SLACK = 30.0


def post_facts(node: "Node", facts: RoundFacts, taken: Taken) -> None:
    node.call(_post, facts, taken, timeout=REPLICATION_TIMEOUT + _SLACK)


def next_update(node: "Node", timeout: float) -> Inbox:
    return node.call(_next_update, timeout, timeout=timeout + _SLACK)


def give_verdict(node: "Node", verdict: str, samples: int, returned: Spans) -> None:
    node.call(_judged, verdict, samples, returned)


def open_round(node: "Node") -> OpenRound | None:
    return node.call(_open_round)


def poll_round(node: "Node", contact: str, poll: RoundPoll, timeout: float = _POLL_TIMEOUT) -> RoundState | None:
    """None if that coordinator does not answer."""
    with contextlib.suppress(ValueError):
        return RoundState.model_validate_json(node.call(Agent.ask, contact, ROUND, poll, timeout))
    return None


def ask_for_deal(node: "Node", contact: str, request: DealRequest, timeout: float = _POLL_TIMEOUT) -> Deal | None:
    with contextlib.suppress(ValueError):
        return Deal.model_validate_json(node.call(Agent.ask, contact, DEAL, request, timeout))
    return None


def upload_part(node: "Node", contact: str, part: UploadPart, content: bytes, timeout: float) -> UploadState | None:
    reply = node.call(Agent.ask, contact, UPLOAD, part, timeout, b"\n" + content, timeout=timeout + _SLACK)
    with contextlib.suppress(ValueError):
        return UploadState.model_validate_json(reply)
    return None


async def _post(agent: Agent, facts: RoundFacts, taken: Taken) -> None:
    await agent.rounds.post(facts, taken)


async def _next_update(agent: Agent, timeout: float) -> Inbox:
    return await agent.rounds.next_update(timeout)


async def _judged(agent: Agent, verdict: str, samples: int, returned: Spans) -> None:
    agent.rounds.judged(verdict, samples, returned)


async def _open_round(agent: Agent) -> OpenRound | None:
    return agent.rounds.open_round()
