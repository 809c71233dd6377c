"""What the coordinator's optimizer must do. `StepRule` does the rest: averaging, clipping and encoding."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import torch

from swarmpulse.schemas.chain import TensorInfo


class TrainedTensor(NamedTuple):
    """One parameter in one step. Its tensors have the shape in `info`."""

    info: TensorInfo
    published: torch.Tensor
    """The weights that peers hold. The optimizer must not change them."""
    unpublished: torch.Tensor
    """The master weights minus the published ones. The optimizer adds its change here."""
    gradient: torch.Tensor
    """The step's clipped mean gradient, which the optimizer may overwrite."""
    learning_rate: float
    weight_decay: float


class ServerOptimizer(Protocol):
    """The optimizer that the coordinator steps. It is constructed from the trained parameters' `TensorInfo`."""

    @property
    def state(self) -> Mapping[str, torch.Tensor]:
        """The optimizer's whole state, by name. Checkpoints save these tensors, and restore them in place."""

    def step(self, tensors: Sequence[TrainedTensor], number: int) -> None:
        """Take one step. `number` counts the steps that this state has seen, this one included."""
