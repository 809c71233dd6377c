"""Telling whether two peers hold the same weights."""

import hashlib
import random
from collections.abc import Iterable

import torch

from swarmpulse.schemas.report import Sketch

_VALUES_PER_TENSOR = 61


def fingerprint(tensors: Iterable[torch.Tensor]) -> str:
    digest = hashlib.blake2b(digest_size=8)
    for tensor in tensors:
        digest.update(tensor.detach().to("cpu", torch.float32).contiguous().numpy().data)
    return digest.hexdigest()


class Sketcher:
    """Makes a `Sketch` from a few values of each tensor. That is nearly free and, unlike a hash, tolerates rounding."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self._tensors = list(tensors)
        count = len(self._sample())
        # Python's generator gives the same signs on every machine and version, and leaves torch's alone.
        rng = random.Random(0)
        signs = [1.0 if rng.random() < 0.5 else -1.0 for _ in range(4 * count)]
        self._signs = torch.tensor(signs, device="cpu").view(4, count)

    def sketch(self, step: int) -> Sketch | None:
        """A sketch of the present weights, or None if they are not finite."""
        sample = self._sample()
        norm, *values = (float(f"{value:.7g}") for value in [sample.norm(), *(self._signs.double() @ sample)])
        try:
            return Sketch.model_validate({"step": step, "norm": norm, "values": tuple(values)})
        except ValueError:
            return None

    def _sample(self) -> torch.Tensor:
        flat = (tensor.detach().reshape(-1) for tensor in self._tensors)
        return torch.cat([each[:: len(each) // _VALUES_PER_TENSOR + 1].to("cpu").double() for each in flat])
