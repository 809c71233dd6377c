"""A coordinator's calls from its main process to its own `RoundService`, which documents them."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from swarmpulse.schemas.chain import Spans
from swarmpulse.schemas.status import OpenRound
from swarmpulse.swarm.dht.agent import Agent
from swarmpulse.swarm.rounds.coordinator.service import (
    REPLICATION_TIMEOUT,
    AcceptedWork,
    Inbox,
    RoundFacts,
    RoundService,
)

if TYPE_CHECKING:
    from swarmpulse.swarm.dht.node import Node

_SLACK = 30.0


def post_facts(node: "Node", facts: RoundFacts, taken: AcceptedWork) -> None:
    node.call(_on_service, RoundService.post, (facts, taken), timeout=REPLICATION_TIMEOUT + _SLACK)


def next_update(node: "Node", timeout: float) -> Inbox:
    inbox: Inbox = node.call(_on_service, RoundService.next_update, (timeout,), timeout=timeout + _SLACK)
    return inbox


def give_verdict(node: "Node", verdict: str, samples: int, returned: Spans) -> None:
    node.call(_on_service, RoundService.judged, (verdict, samples, returned))


def open_round(node: "Node") -> OpenRound | None:
    current_round: OpenRound | None = node.call(_on_service, RoundService.open_round, ())
    return current_round


async def _on_service(agent: Agent, method: Callable[..., Awaitable[Any]], arguments: tuple[object, ...]) -> Any:
    return await method(await agent.service(RoundService), *arguments)
