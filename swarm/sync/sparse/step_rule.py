"""The coordinator's arithmetic: from the peers' sparse gradients to a sparse change of the weights."""

import math

import torch

from swarmpulse.schemas.task import OptimizerChoice
from swarmpulse.swarm.core.clipping import NormClipper
from swarmpulse.swarm.core.schedule import learning_rate_factor
from swarmpulse.swarm.sync.sparse.codec import (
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
        *,
        beta2: float = BETA2,
        update_keeps_one_in: int = UPDATE_KEEPS_ONE_IN,
        step_keeps_one_in: int = STEP_KEEPS_ONE_IN,
    ) -> None:
        self._choice = choice
        self._beta2 = beta2
        self._update_keeps_one_in = update_keeps_one_in
        self._step_keeps_one_in = step_keeps_one_in
        self.clipper = NormClipper()
        self._gradient_sum = torch.zeros_like(like)
        self._samples = 0
        self.second_moment = torch.zeros_like(like)
        self.unpublished = torch.zeros_like(like)
        self.steps_taken = 0

    def follow(self, choice: OptimizerChoice) -> None:
        self._choice = choice

    def decode(self, update: bytes) -> list[Entries]:
        """Raises `Rejected`."""
        return list(decode(update, len(self._gradient_sum), self._update_keeps_one_in))

    def add(self, peer: str, blocks: list[Entries], samples: int, counted: int) -> None:
        """Take in a sum of gradients over `samples`, with the weight of `counted`."""
        share = counted / samples
        factor = self.clipper.factor(peer, share * norm_of(blocks), counted, self.steps_taken)
        for block in blocks:
            block.add_to(self._gradient_sum, share * factor)
        self._samples += counted

    def close_step(self, weights: torch.Tensor, step: int) -> bytes:
        """The encoded change that follows `step`. `weights` are the published ones, and the caller applies it."""
        choice = self._choice
        rate = choice.learning_rate * learning_rate_factor(choice, step)
        norm = math.hypot(*(float(block.double().norm()) for block in self._gradient_sum.split(BLOCK))) / self._samples
        scale = min(1.0, choice.max_grad_norm / (norm + _EPSILON)) / self._samples
        self.steps_taken += 1
        bias_correction = 1 - self._beta2**self.steps_taken

        vectors = weights, self._gradient_sum, self.second_moment, self.unpublished
        for published, gradient, moment, unpublished in zip(*(each.split(BLOCK) for each in vectors), strict=True):
            gradient *= scale
            moment.mul_(self._beta2).addcmul_(gradient, gradient, value=1 - self._beta2)
            denominator = (moment / bias_correction).sqrt_().add_(_EPSILON)
            unpublished.sub_(published + unpublished, alpha=rate * choice.weight_decay)
            unpublished.addcdiv_(gradient, denominator, value=-rate)
            gradient.zero_()
        self._samples = 0
        return take_largest(self.unpublished, self._step_keeps_one_in)
