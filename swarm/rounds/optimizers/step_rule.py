"""The coordinator's arithmetic: from the peers' sparse gradients to a sparse change of the weights."""

import math
from collections.abc import Iterator, Sequence

import torch

from swarmpulse.schemas.chain import TensorInfo
from swarmpulse.schemas.task import OptimizerChoice
from swarmpulse.swarm.control.schedule import learning_rate_factor
from swarmpulse.swarm.rounds.checks.clipping import NormClipper
from swarmpulse.swarm.rounds.codecs.top_k import (
    BLOCK,
    STEP_KEEPS_ONE_IN,
    UPDATE_KEEPS_ONE_IN,
    Entries,
    decode,
    norm_of,
    take_largest,
)

BETA2 = 0.99
_EPSILON = 1e-8


class StepRule:
    """AdamW without a first moment, since the peers' error buffers already act as one.

    Its master weights are the published ones plus `unpublished`. Each update is added to one sum as it comes, so the
    memory does not depend on their number. The keywords are for the simulation, which compares other recipes.
    """

    def __init__(
        self,
        like: torch.Tensor,
        choice: OptimizerChoice,
        tensors: Sequence[TensorInfo] = (),
        *,
        beta2: float = BETA2,
        update_keeps_one_in: int = UPDATE_KEEPS_ONE_IN,
        step_keeps_one_in: int = STEP_KEEPS_ONE_IN,
    ) -> None:
        self._choice = choice
        self._stretches = list(_stretches(tensors or [TensorInfo(names=[], shape=[1, len(like)], dtype="float32")]))
        self._beta2 = beta2
        self._update_keeps_one_in = update_keeps_one_in
        self._step_keeps_one_in = step_keeps_one_in
        self.clipper = NormClipper()
        self._gradient_sum = torch.zeros_like(like)
        self._samples = 0
        self.second_moment = torch.zeros_like(like)
        self.unpublished = torch.zeros_like(like)
        self.steps_taken = 0
        self.published: str | None = None
        """The digest of the weights that `unpublished` adds to. Whoever applies a change sets it."""
        self.change: bytes | None = None
        """That of a step which has been closed and not yet published."""

    def follow(self, choice: OptimizerChoice) -> None:
        self._choice = choice

    def begin(self, weights: str) -> None:
        """Open an empty step after these weights. If they are not ours, only the second moment is still of use."""
        if weights != self.published:
            self.unpublished.zero_()
            self.published = weights
            self.change = None
        self._gradient_sum.zero_()
        self._samples = 0

    def decode(self, update: bytes) -> list[Entries]:
        """Raises `Rejected`."""
        return list(decode(update, len(self._gradient_sum), self._update_keeps_one_in))

    def add(self, peer: str, blocks: list[Entries], samples: int, counted: int) -> float:
        """Take in a sum of gradients over `samples`, with the weight of `counted`. Returns what it was scaled by."""
        share = counted / samples
        scale = share * self.clipper.factor(peer, share * norm_of(blocks), counted, self.steps_taken)
        self.add_scaled(blocks, scale, counted)
        return scale

    def add_scaled(self, blocks: list[Entries], scale: float, counted: int) -> None:
        for block in blocks:
            block.add_to(self._gradient_sum, scale)
        self._samples += counted

    def close_step(self, weights: torch.Tensor, step: int, fullness: float = 1.0) -> bytes:
        """The encoded change that follows `step`. `weights` are the published ones, and the caller applies it.

        The gradient of a step that is only partly full is scaled down, so a sample weighs the same as in any other.
        """
        choice = self._choice
        full_rate = choice.learning_rate * learning_rate_factor(choice, step)
        norm = math.hypot(*(float(block.double().norm()) for block in self._gradient_sum.split(BLOCK))) / self._samples
        scale = fullness * min(1.0, choice.max_grad_norm / (norm + _EPSILON)) / self._samples
        self.steps_taken += 1
        bias_correction = 1 - self._beta2**self.steps_taken

        vectors = weights, self._gradient_sum, self.second_moment, self.unpublished
        for stretch, rate_factor, weight_decay in self._stretches:
            published, gradient, moment, unpublished = (each[stretch] for each in vectors)
            rate = rate_factor * full_rate
            gradient *= scale
            moment.mul_(self._beta2).addcmul_(gradient, gradient, value=1 - self._beta2)
            denominator = (moment / bias_correction).sqrt_().add_(_EPSILON)
            decay = choice.weight_decay if weight_decay is None else weight_decay
            if decay and moment.max() > 0:  # a layer that is still frozen on every peer stays as it is
                unpublished.sub_(published + unpublished, alpha=rate * decay)
            unpublished.addcdiv_(gradient, denominator, value=-rate)
            gradient.zero_()
        self._samples = 0
        return take_largest(self.unpublished, self._step_keeps_one_in)


def _stretches(tensors: Sequence[TensorInfo]) -> Iterator[tuple[slice, float, float | None]]:
    """Parts of the tensors, a block long at most, each with its factor of the rate and any weight decay of its own."""
    start = 0
    for tensor in tensors:
        stop = start + tensor.size
        for first in range(start, stop, BLOCK):
            yield slice(first, min(first + BLOCK, stop)), tensor.rate_factor, tensor.own_decay
        start = stop
