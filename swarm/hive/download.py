"""Downloading a peer's weights without an averager, or a model to put them in. It runs in a DHT process of its own."""

import asyncio
import math
from pathlib import Path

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
from swarmpulse.swarm.weights import fingerprint

_CHUNK_TIMEOUT = 30.0
_WIDEST = 8  # bytes a value
_FRAMING = 2**16


async def download_weights(p2p: P2P, peer: PeerID, layout: Layout, path: Path) -> tuple[int, str]:
    """Write them to `path`, and return their step and fingerprint. The optimizer's state follows, and is not read."""
    torch.set_num_threads(1)  # OpenMP's threads do not survive the fork
    stub = TrainingStateAverager.get_stub(p2p, peer, namespace=layout.prefix)
    stream = await asyncio.wait_for(stub.rpc_download_state(averaging_pb2.DownloadRequest()), _CHUNK_TIMEOUT)
    shapes, tensors = list(layout.shapes.values()), list[torch.Tensor]()
    step, parts, size = None, list[object](), 0
    async for message in aiter_with_timeout(stream, timeout=_CHUNK_TIMEOUT):
        if message.metadata:
            step = MSGPackSerializer.loads(message.metadata)["epoch"]
        if message.tensor_part.dtype and parts:  # the first part of the next tensor
            tensors.append(_assemble(parts, shapes[len(tensors)]))
            parts, size = [], 0
            if len(tensors) == len(shapes):
                break
        parts.append(message.tensor_part)
        size += message.tensor_part.ByteSize() + 64  # an empty part costs something too
        if size > _WIDEST * math.prod(shapes[len(tensors)]) + _FRAMING:
            raise ValueError("it sends more than its model holds")
    if parts:
        tensors.append(_assemble(parts, shapes[len(tensors)]))
    if len(tensors) != len(shapes) or not isinstance(step, int) or step < 0:
        raise ValueError("it did not send all its weights")
    save_file(dict(zip(layout.shapes, tensors, strict=True)), path, metadata={"format": "pt"})
    return step, fingerprint(tensors)


def _assemble(parts: list[object], shape: list[int]) -> torch.Tensor:
    whole = combine_from_streaming(parts)
    if list(whole.size) != shape:
        raise ValueError("its weights do not have the shapes that it named")
    tensor: torch.Tensor = deserialize_torch_tensor(whole).detach()
    if not tensor.isfinite().all():
        raise ValueError("its weights are not finite")
    return tensor
