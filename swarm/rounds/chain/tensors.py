"""A model's tensors as sparse rounds see them: one float32 vector of weights, one of buffers, and the rest."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from swarmpulse.schemas.chain import ModelInfo, TensorInfo
from swarmpulse.swarm.protocol.blobs import digest_of
from swarmpulse.swarm.rounds.codecs.codec import Part
from swarmpulse.swarm.runtime.errors import ConfigError
from swarmpulse.swarm.sync.shapes import check_shapes

VALUES_AT_ONCE = 2**21  # work on a large tensor goes in such pieces, so that temporary copies stay small
LARGEST_BUFFER = 2**14  # buffers travel uncompressed, and larger ones are masks and tables that never change


class Named(NamedTuple):
    """A tensor of a model, with each name that it has there."""

    names: list[str]
    tensor: torch.Tensor

    def describe(self) -> TensorInfo:
        dtype = str(self.tensor.dtype).removeprefix("torch.")
        return TensorInfo(names=self.names, shape=list(self.tensor.shape), dtype=dtype)


class ModelParts(NamedTuple):
    """A model's `state_dict`, split by how sparse rounds treat each tensor."""

    trained: list[Named]
    frozen: list[Named]
    """The parameters that are not trained, and the buffers that are not sent with updates and steps."""
    buffers: list[Named]

    def check_against(self, info: ModelInfo) -> None:
        """Raise `OtherModel` unless these tensors match those of the run's model."""
        for kind, ours, theirs in (
            ("trained parameters", self.trained, info.parameters),
            ("frozen parameters and large buffers", self.frozen, info.frozen),
            ("buffers", self.buffers, info.buffers),
        ):
            own_shapes = [(each.names[0], list(each.tensor.shape)) for each in ours]
            check_shapes(own_shapes, [(each.names[0], each.shape) for each in theirs], kind)


def split_model(model: torch.nn.Module, trained: Iterable[torch.Tensor]) -> ModelParts:
    """Split a model's tensors, keeping their order. Moving a model replaces its buffers, so do not hold on to them."""
    names = defaultdict(list)
    for name, value in model.state_dict(keep_vars=True).items():
        if isinstance(value, torch.Tensor):
            names[value].append(name)
    wanted = set(trained)
    if not wanted or not wanted <= names.keys():
        raise ConfigError("Sparse rounds need parameters to train, and all of them must be in the model's state_dict.")
    buffers = set(model.buffers())
    parts = ModelParts([], [], [])
    for tensor, its_names in names.items():
        if tensor in wanted:
            kind = parts.trained
        elif tensor in buffers and tensor.numel() <= (LARGEST_BUFFER if tensor.is_floating_point() else 1):
            kind = parts.buffers
        else:
            kind = parts.frozen
        kind.append(Named(its_names, tensor))
    return parts


def join_values(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """A float32 copy of all their values, on the first one's device."""
    flat = [each.detach().to(tensors[0].device, torch.float32).reshape(-1) for each in tensors]
    return torch.cat(flat) if flat else torch.zeros(0)


def are_sound(buffers: torch.Tensor, published: torch.Tensor) -> bool:
    """Whether each value is finite or equal to the published one, as in a mask that has always held infinities."""
    return bool((buffers.isfinite() | (buffers == published)).all())


def as_bytes(vector: torch.Tensor) -> memoryview:
    return vector.cpu().numpy().data.cast("B") if len(vector) else memoryview(b"")


def from_bytes(content: bytes) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(content, "<f4").copy())


def digest_of_values(tensors: Iterable[torch.Tensor]) -> str:
    blocks = (block for each in tensors for block in each.detach().reshape(-1).split(VALUES_AT_ONCE))
    return digest_of(as_bytes(block.float()) for block in blocks)


class Weights:
    """Reads and changes tensors as if they were one float32 vector, wherever they lie.

    A tensor of another type or layout gets a float32 shadow in main memory, so that no small change is rounded away.
    """

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self._tensors = tensors
        self._shadows: dict[int, torch.Tensor] = {}
        self._versions = self._present_versions()

    @property
    def changed_by_others(self) -> bool:
        """Whether other code has written to the tensors since this object last changed or hashed them."""
        return self._versions != self._present_versions()

    def digest(self) -> str:
        if self.changed_by_others:
            self._shadows.clear()
            self._versions = self._present_versions()
        return digest_of_values(self._shadows.get(number, each) for number, each in enumerate(self._tensors))

    def apply(self, change: Iterable[Part], sign: int = 1) -> None:
        """Add a decoded step. Subtracting one gives the weights before it only up to rounding."""
        flat = [self._flat(number) for number in range(len(self._tensors))]
        for part in change:
            part.add_to(flat, sign)
        self._write_shadows_back()

    def load(self, pieces: Iterator[bytes]) -> None:
        """Overwrite all the tensors with a snapshot's bytes, piece by piece."""
        piece = torch.zeros(0)
        try:
            for number in range(len(self._tensors)):
                rest = self._flat(number)
                while len(rest):
                    piece = piece if len(piece) else from_bytes(next(pieces))
                    count = min(len(rest), len(piece))
                    rest[:count] = piece[:count]
                    rest = rest[count:]
                    piece = piece[count:]
        finally:
            self._write_shadows_back()

    def _flat(self, number: int) -> torch.Tensor:
        tensor = self._tensors[number].detach()
        if number not in self._shadows:
            if tensor.dtype == torch.float32 and tensor.is_contiguous():
                return tensor.view(-1)
            self._shadows[number] = tensor.to("cpu", torch.float32).reshape(-1).clone()
        return self._shadows[number]

    def _write_shadows_back(self) -> None:
        for number, shadow in self._shadows.items():
            self._tensors[number].detach().copy_(shadow.view(self._tensors[number].shape))
        self._versions = self._present_versions()

    def _present_versions(self) -> list[int]:
        return [each._version for each in self._tensors]
