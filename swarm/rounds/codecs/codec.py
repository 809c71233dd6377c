"""What a codec must do. It may be as lossy as it likes, since what it leaves out stays with the sender."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

import torch


class Part(Protocol):
    """A part of a decoded message. Its methods take the model's tensors in their order, or all joined into one."""

    @property
    def size(self) -> int:
        """How many values it holds."""

    def add_to(self, tensors: Sequence[torch.Tensor], scale: float = 1.0) -> None:
        """The tensors are flat and float32. With a scale of 1, every device must get the same bits."""

    def norm(self) -> float: ...

    def pattern(self, most: int) -> bytes:
        """The places and signs of about `most` values. A copy has the same pattern at any scale."""

    def alignment(self, parameters: Sequence[torch.Tensor]) -> tuple[float, float]:
        """Over the gradients where it has values: their dot product with its signs, and their sum of squares."""


class Codec(Protocol):
    """It is made for one model, from the `TensorInfo` of the trained parameters."""

    @property
    def max_size(self) -> int:
        """The most bytes that a message can have."""

    def split(self, vector: torch.Tensor) -> Sequence[torch.Tensor]:
        """Views of the joined tensors, which are encoded one at a time. A message is their encodings in order."""

    def take(self, piece: torch.Tensor) -> bytes:
        """Encode one such view, and subtract what the receiver will decode. If it raises, the view is unchanged."""

    def decode(self, message: bytes) -> Iterator[Part]:
        """Raises `Rejected` on reaching anything wrong."""


def take_message(codec: Codec, vector: torch.Tensor) -> bytes:
    """Encode a whole vector, and leave in it what was not sent."""
    return b"".join(map(codec.take, codec.split(vector)))


def norm_of(parts: Iterable[Part]) -> float:
    return math.hypot(*(part.norm() for part in parts))
