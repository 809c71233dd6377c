"""What the coordinator's optimizer must do. `StepRule` does the rest: averaging, clipping and encoding."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import torch

from swarmpulse.schemas.chain import TensorInfo


class TrainedTensor(NamedTuple):
    """One parameter in one step. Its tensors have the shape in `info`."""

    info: TensorInfo
    published: torch.Tensor
    """The weights that peers hold, which are only to be read."""
    unpublished: torch.Tensor
    """The master weights less the published ones. The optimizer adds its change here."""
    gradient: torch.Tensor
    """The step's clipped mean, which the optimizer may overwrite."""
    learning_rate: float
    weight_decay: float


class ServerOptimizer(Protocol):
    """It is made for one model, from the `TensorInfo` of the trained parameters."""

    @property
    def state(self) -> Mapping[str, torch.Tensor]:
        """All that it remembers, by name. Checkpoints save these tensors, and restore them in place."""

    def step(self, tensors: Sequence[TrainedTensor], number: int) -> None:
        """`number` counts the steps that its state has seen, this one included."""
