"""Downloading a peer's weights, from the main process. A download keeps its node busy, so use a spare node."""

from pathlib import Path
from typing import TYPE_CHECKING

from hivemind.p2p import PeerID

from swarmpulse.schemas.calls import Layout
from swarmpulse.swarm.dht import state_download, stock_state
from swarmpulse.swarm.dht.agent import Agent

if TYPE_CHECKING:
    from swarmpulse.swarm.dht.node import Node


def download_weights(node: "Node", contact: str, layout: Layout, path: Path, timeout: float) -> tuple[int, str]:
    """Write a peer's weights to `path`, and return their step and fingerprint."""
    return node.call(_download_weights, contact, layout, path, timeout=timeout)


def stock_donors(node: "Node", run_id: str) -> list[str]:
    """The nodes that offer the state of a `hivemind.Optimizer` with this `run_id`, highest step first."""
    return stock_state.donors_among(node.fetch_stock([stock_state.donors_key(run_id)])[0])


def download_stock_state(
    node: "Node", contact: str, run_id: str, folder: Path, room: int, timeout: float
) -> tuple[int, str, list[str]]:
    return node.call(_download_state, contact, run_id, folder, room, timeout=timeout)


async def _download_weights(agent: Agent, contact: str, layout: Layout, path: Path) -> tuple[int, str]:
    return await state_download.download_weights(agent.p2p, PeerID.from_base58(contact), layout, path)


async def _download_state(
    agent: Agent, contact: str, run_id: str, folder: Path, room: int
) -> tuple[int, str, list[str]]:
    return await stock_state.download_state(agent.p2p, PeerID.from_base58(contact), run_id, folder, room)
