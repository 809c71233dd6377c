"""The coordinator's arithmetic: from the peers' sparse gradients to a sparse change of the weights."""

import math
from collections.abc import Sequence

import torch

from swarmpulse.schemas.chain import TensorInfo
from swarmpulse.schemas.task import OptimizerChoice
from swarmpulse.swarm.control.schedule import learning_rate_factor
from swarmpulse.swarm.rounds.chain.tensors import VALUES_AT_ONCE
from swarmpulse.swarm.rounds.checks.clipping import NormClipper
from swarmpulse.swarm.rounds.codecs import step_codec, update_codec
from swarmpulse.swarm.rounds.codecs.codec import Part, norm_of, take_message
from swarmpulse.swarm.rounds.optimizers import OPTIMIZERS
from swarmpulse.swarm.rounds.optimizers.optimizer import TrainedTensor

_EPSILON = 1e-8


class StepRule:
    """Averages a step's updates, has the task's optimizer step the master weights, and encodes the change.

    The master weights are the published ones plus `unpublished`, so what one step's encoding leaves out goes into a
    later one. Each update is added to one sum as it comes, so memory does not depend on their number.
    """

    def __init__(self, tensors: Sequence[TensorInfo], choice: OptimizerChoice) -> None:
        self.optimizer = OPTIMIZERS[choice.name](tensors)
        self.update_codec, self.step_codec = update_codec(tensors), step_codec(tensors)
        self.clipper = NormClipper()
        self._tensors = tensors
        self.choice = choice
        self._gradient_sum = torch.zeros(sum(each.size for each in tensors), dtype=torch.float32)
        self._samples = 0
        self.unpublished = torch.zeros_like(self._gradient_sum)
        self.steps_taken = 0
        self.published: str | None = None
        """The digest of the weights that `unpublished` adds to. Whoever applies a change sets it."""
        self.change: bytes | None = None
        """The encoded change of a step that has been computed and not yet published."""

    @property
    def state(self) -> dict[str, torch.Tensor]:
        """The tensors that a checkpoint keeps."""
        return {**self.optimizer.state, "unpublished": self.unpublished}

    def begin(self, weights: str) -> None:
        """Open an empty step on the weights with this digest. If that is not `published`, `unpublished` is dropped."""
        if weights != self.published:
            self.unpublished.zero_()
            self.published = weights
            self.change = None
        self._gradient_sum.zero_()
        self._samples = 0

    def decode(self, update: bytes) -> list[Part]:
        """Decode an update's gradients. Raises `Rejected` if they are invalid."""
        return list(self.update_codec.decode(update))

    def add(self, peer: str, parts: list[Part], samples: int, counted: int) -> float:
        """Clip and add a gradient sum over `samples`, weighted as `counted` samples. Returns the scale applied."""
        share = counted / samples
        scale = share * self.clipper.factor(peer, share * norm_of(parts), counted, self.steps_taken)
        self.add_scaled(parts, scale, counted)
        return scale

    def add_scaled(self, parts: list[Part], scale: float, counted: int) -> None:
        for part in parts:
            part.add_to([self._gradient_sum], scale)
        self._samples += counted

    def close_step(self, weights: torch.Tensor, step: int, fullness: float = 1.0) -> bytes:
        """Step the optimizer, and return the encoded change, which the caller applies to the published `weights`.

        The gradient of a step that is only partly full is scaled down, so a sample weighs the same as in any other.
        """
        choice = self.choice
        full_rate = choice.learning_rate * learning_rate_factor(choice, step)
        pieces = self._gradient_sum.split(VALUES_AT_ONCE)
        norm = math.hypot(*(float(piece.double().norm()) for piece in pieces)) / self._samples
        scale = fullness * min(1.0, choice.max_grad_norm / (norm + _EPSILON)) / self._samples
        self._gradient_sum *= scale
        self.steps_taken += 1

        sizes = [each.size for each in self._tensors]
        vectors = (each.split(sizes) for each in (weights, self.unpublished, self._gradient_sum))
        tensors = []
        for info, published, unpublished, gradient in zip(self._tensors, *vectors, strict=True):
            views = published.view(info.shape), unpublished.view(info.shape), gradient.view(info.shape)
            decay = choice.weight_decay if info.own_decay is None else info.own_decay
            tensors.append(TrainedTensor(info, *views, info.rate_factor * full_rate, decay))
        self.optimizer.step(tensors, self.steps_taken)
        self._gradient_sum.zero_()
        self._samples = 0
        return take_message(self.step_codec, self.unpublished)
