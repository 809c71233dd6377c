"""Downloading the state of a trainer that uses hivemind's own optimizer, as the stock monitor does."""

import json
from pathlib import Path

import torch
from hivemind.p2p import P2P, PeerID
from hivemind.utils.serializer import MSGPackSerializer
from safetensors.torch import save_file

from swarmpulse.schemas.stored import OPTIMIZER_FILE, WEIGHTS_FILE
from swarmpulse.swarm.dht.state_download import receive_tensors
from swarmpulse.swarm.dht.stock import StockEntry, key_of, state_prefix
from swarmpulse.swarm.protocol.fingerprint import fingerprint


def donors_key(run_id: str) -> bytes:
    return key_of(run_id, "state_averager.all_averagers")


def donors_among(entries: set[StockEntry]) -> list[str]:
    """The nodes that offer their state, highest step first."""
    found = []
    for entry in sorted(entries, key=lambda each: each.expires_at):
        try:
            step = MSGPackSerializer.loads(entry.raw)
        except Exception:  # msgpack raises many kinds of error for junk
            continue
        found.append((PeerID(entry.subkey).to_base58(), step))
    offers = {node: step for node, step in dict(found).items() if isinstance(step, int | float)}
    return sorted(offers, key=offers.__getitem__, reverse=True)


async def download_state(p2p: P2P, peer: PeerID, run_id: str, folder: Path, room: int) -> tuple[int, str, list[str]]:
    """Save a peer's state in `folder`. Returns its step, fingerprint and weight names, which are made up by number."""
    torch.set_num_threads(1)  # OpenMP's threads do not survive the fork
    metadata, tensors = await receive_tensors(p2p, peer, state_prefix(run_id), room)
    layout = metadata.get("optimizer_metadata", [])
    count = len(tensors) - sum(each.get("type") == "tensor" for each in layout)
    step = metadata.get("epoch")
    if count < 1 or not isinstance(step, int) or step < 0:
        raise ValueError("it did not send all its state")
    weights = {f"parameter_{number}": each for number, each in enumerate(tensors[:count])}
    statistics = {f"tensor_{number}": each for number, each in enumerate(tensors[count:])}
    save_file(weights, folder / WEIGHTS_FILE, metadata={"format": "pt"})
    save_file(
        statistics,
        folder / OPTIMIZER_FILE,
        metadata={"format": "pt", "version": "1", "hivemind_layout": json.dumps(layout)},
    )
    return step, fingerprint(weights.values()), list(weights)
