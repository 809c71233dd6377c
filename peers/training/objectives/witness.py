"""Witnesses: a few bits for each sequence, which show that its gradient was computed.

They are the signs of random projections of the loss's gradient at the input embeddings. That takes a whole forward and
backward pass on the right tokens and weights, and costs nothing more. Another device or precision flips few of them.
"""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from swarmpulse.swarm.rounds.updates import WITNESS_SIZE

_TOKEN_MIXES = 16  # projections over tokens. Times 8 over features, that gives a witness's 128 bits


class InputGradients:
    """Hooks a model's input embeddings, to compute witnesses from the gradient of its last backward pass."""

    def __init__(self, model: Any) -> None:
        self._probe: torch.Tensor | None = None
        model.get_input_embeddings().register_forward_hook(self._add_probe)

    def take_signs(self, positions: Iterable[int]) -> list[bytes]:
        """The witness of each sequence in the last batch. Their `positions` in the data seed the projections."""
        probe, self._probe = self._probe, None
        assert probe is not None and probe.grad is not None
        gradients = probe.grad.float().flatten(2)
        gradients /= gradients.abs().amax(dim=2, keepdim=True).clamp(min=1e-30)  # so that no one token decides
        _, length, width = gradients.shape
        streams = [hashlib.shake_128(f"witness/{each}".encode()).digest(width + 2 * length) for each in positions]
        bits = np.unpackbits(np.frombuffer(b"".join(streams), np.uint8)).reshape(len(streams), -1)
        coins = torch.from_numpy(bits).to(gradients.device).float() * 2 - 1
        features = coins[:, : 8 * width].view(-1, width, 8)
        tokens = coins[:, 8 * width :].view(-1, length, _TOKEN_MIXES)
        projections = tokens.transpose(1, 2) @ (gradients @ features)
        return [np.packbits(each).tobytes() for each in (projections > 0).cpu().numpy()]

    def _add_probe(self, module: torch.nn.Module, arguments: object, output: torch.Tensor) -> torch.Tensor:
        """Adds zeros that collect the gradient. The sum is a new tensor, which some models change in place."""
        self._probe = torch.zeros_like(output, requires_grad=True)
        return output + self._probe


def agreement(ours: bytes, theirs: bytes) -> float:
    """The fraction of bits on which two witnesses agree. It is about a half for a guess."""
    return 1 - (int.from_bytes(ours) ^ int.from_bytes(theirs)).bit_count() / (8 * WITNESS_SIZE)
