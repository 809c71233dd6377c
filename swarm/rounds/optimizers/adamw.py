"""AdamW without a first moment, since the peers' error buffers already act as one."""

from collections.abc import Sequence

import torch

from swarmpulse.schemas.chain import TensorInfo
from swarmpulse.swarm.rounds.chain.tensors import VALUES_AT_ONCE
from swarmpulse.swarm.rounds.optimizers.optimizer import TrainedTensor

BETA2 = 0.99
_EPSILON = 1e-8


class AdamW:
    """A `ServerOptimizer` whose only state is the second moment."""

    def __init__(self, tensors: Sequence[TensorInfo], beta2: float = BETA2) -> None:
        sizes = [each.size for each in tensors]
        self.state = {"second_moment": torch.zeros(sum(sizes), dtype=torch.float32)}
        self._moments = self.state["second_moment"].split(sizes)
        self._beta2 = beta2

    def step(self, tensors: Sequence[TrainedTensor], number: int) -> None:
        bias_correction = 1 - self._beta2**number
        for tensor, whole_moment in zip(tensors, self._moments, strict=True):
            wholes = tensor.published, tensor.unpublished, tensor.gradient, whole_moment
            pieces = (each.view(-1).split(VALUES_AT_ONCE) for each in wholes)
            for published, unpublished, gradient, moment in zip(*pieces, strict=True):
                moment.mul_(self._beta2).addcmul_(gradient, gradient, value=1 - self._beta2)
                denominator = (moment / bias_correction).sqrt_().add_(_EPSILON)
                if tensor.weight_decay and moment.any():  # a layer that is still frozen on every peer stays as it is
                    unpublished.sub_(published + unpublished, alpha=tensor.learning_rate * tensor.weight_decay)
                unpublished.addcdiv_(gradient, denominator, value=-tensor.learning_rate)
