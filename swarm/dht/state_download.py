"""Downloading a peer's weights without an averager."""

import asyncio
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from hivemind.compression import deserialize_torch_tensor
from hivemind.optim.state_averager import TrainingStateAverager
from hivemind.p2p import P2P, PeerID
from hivemind.proto import averaging_pb2
from hivemind.utils.asyncio import aiter_with_timeout
from hivemind.utils.serializer import MSGPackSerializer
from hivemind.utils.streaming import combine_from_streaming
from safetensors.torch import save_file

from swarmpulse.schemas.calls import Layout
from swarmpulse.swarm.protocol.fingerprint import fingerprint

_CHUNK_TIMEOUT = 30.0
_WIDEST = 8  # bytes per value, in the widest dtype
_FRAMING = 2**16
_LARGEST_STATE = 32  # the optimizer's state, as a multiple of the weights' size


async def download_weights(p2p: P2P, peer: PeerID, layout: Layout, path: Path) -> tuple[int, str]:
    """Save a peer's weights to `path`, and return their step and fingerprint. Run it in a spare DHT process."""
    torch.set_num_threads(1)  # OpenMP's threads do not survive the fork
    metadata, tensors = await receive_state(p2p, peer, layout, with_optimizer=False)
    save_file(dict(zip(layout.shapes, tensors, strict=True)), path, metadata={"format": "pt"})
    return metadata["epoch"], fingerprint(tensors)


async def receive_state(
    p2p: P2P, peer: PeerID, layout: Layout, *, with_optimizer: bool, on_bytes: Callable[[int], object] = int
) -> tuple[dict[str, Any], list[torch.Tensor]]:
    """Download a peer's metadata, weights and, if asked, optimizer tensors. It never times out while bytes flow."""
    shapes = list(layout.shapes.values())
    tensors: list[torch.Tensor] = []
    parts: list[object] = []
    metadata: dict[str, Any] = {}
    room = _room_for(math.prod(shapes[0]))
    async for message in await _open_stream(p2p, peer, layout.prefix):
        if message.metadata:
            metadata = dict(MSGPackSerializer.loads(message.metadata))
        if message.tensor_part.dtype and parts:  # the first part of the next tensor
            tensors.append(_assemble(parts, shapes[len(tensors) :]))
            parts = []
            if len(tensors) < len(shapes):
                room = _room_for(math.prod(shapes[len(tensors)]))
            elif not with_optimizer:
                break
            elif len(tensors) == len(shapes):
                room = _LARGEST_STATE * sum(_room_for(math.prod(shape)) for shape in shapes)
        parts.append(message.tensor_part)
        on_bytes(size := message.tensor_part.ByteSize())
        room -= size + 64  # an empty part costs something too
        if room < 0:
            raise ValueError("it sends more than its model holds")
    if parts:
        tensors.append(_assemble(parts, shapes[len(tensors) :]))
    step = metadata.get("epoch")
    if len(tensors) < len(shapes) or not isinstance(step, int) or step < 0:
        raise ValueError("it did not send all its weights")
    return metadata, tensors


async def receive_tensors(p2p: P2P, peer: PeerID, prefix: str, room: int) -> tuple[dict[str, Any], list[torch.Tensor]]:
    """Download the metadata and all tensors of a peer whose layout is unknown, if they fit in `room` bytes."""
    metadata: dict[str, Any] = {}
    parts: list[list[object]] = []
    async for message in await _open_stream(p2p, peer, prefix):
        if message.metadata:
            metadata = dict(MSGPackSerializer.loads(message.metadata))
        if message.tensor_part.dtype:
            parts.append([])
        parts[-1].append(message.tensor_part)
        room -= message.ByteSize() + 1024
        if room < 0:
            raise ValueError("its state is too large for this machine's memory or disk")
    return metadata, [_assemble(parts.pop(0), []) for _ in range(len(parts))]


async def _open_stream(p2p: P2P, peer: PeerID, prefix: str) -> Any:
    stub = TrainingStateAverager.get_stub(p2p, peer, namespace=prefix)
    stream = await asyncio.wait_for(stub.rpc_download_state(averaging_pb2.DownloadRequest()), _CHUNK_TIMEOUT)
    return aiter_with_timeout(stream, timeout=_CHUNK_TIMEOUT)


def _room_for(values: int) -> int:
    return _WIDEST * values + _FRAMING


def _assemble(parts: list[object], shapes_to_come: list[list[int]]) -> torch.Tensor:
    whole = combine_from_streaming(parts)
    if shapes_to_come and list(whole.size) != shapes_to_come[0]:
        raise ValueError("its weights do not have the shapes that it named")
    tensor: torch.Tensor = deserialize_torch_tensor(whole).detach()
    if not tensor.isfinite().all():
        raise ValueError("its weights are not finite")
    return tensor
