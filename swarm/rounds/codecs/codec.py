"""The `Codec` protocol. A codec may be very lossy, since the sender keeps what was left out (error feedback)."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

import torch


class Part(Protocol):
    """A part of a decoded message. Its methods take the model's tensors in their order, or all joined into one."""

    @property
    def size(self) -> int:
        """The number of values in this part."""

    def add_to(self, tensors: Sequence[torch.Tensor], scale: float = 1.0) -> None:
        """Add the values times `scale` to flat float32 tensors. At scale 1, every device must get the same bits."""

    def norm(self) -> float: ...

    def pattern(self, most: int) -> bytes:
        """The positions and signs of about `most` values, which identify a copy at any scale."""

    def alignment(self, parameters: Sequence[torch.Tensor]) -> tuple[float, float]:
        """The gradients' dot product with this part's signs, and their sum of squares, both over its positions only."""


class Codec(Protocol):
    """Compresses a vector of one model's trained parameters. It is constructed from their `TensorInfo`."""

    @property
    def max_size(self) -> int:
        """The most bytes that a message can have."""

    def split(self, vector: torch.Tensor) -> Sequence[torch.Tensor]:
        """Cut the vector into views that are encoded one at a time. A message is their encodings in order."""

    def take(self, piece: torch.Tensor) -> bytes:
        """Encode a view from `split`, and subtract from it what was encoded. If this raises, the view is unchanged."""

    def decode(self, message: bytes) -> Iterator[Part]:
        """Yield a message's parts lazily. Raises `Rejected` on reaching an invalid one."""


def take_message(codec: Codec, vector: torch.Tensor) -> bytes:
    """Encode a whole vector, and leave in it what was not sent."""
    return b"".join(map(codec.take, codec.split(vector)))


def norm_of(parts: Iterable[Part]) -> float:
    return math.hypot(*(part.norm() for part in parts))
