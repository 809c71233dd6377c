"""What every `ServerOptimizer` must do."""

from typing import get_args

import pytest
import torch

from support.vectors import described
from swarmpulse.schemas.task import OptimizerChoice
from swarmpulse.swarm.rounds.optimizers import OPTIMIZERS
from swarmpulse.swarm.rounds.optimizers.optimizer import TrainedTensor

INFOS = described([8, 6], [6], [], [4, 3, 2, 2])
pytestmark = pytest.mark.parametrize("name", get_args(OptimizerChoice.model_fields["name"].annotation))


def ones():
    return [torch.ones(each.shape) for each in INFOS]


def change_after(optimizer, number, weights, gradients, rate=0.05, decay=0.0):
    tensors = [
        TrainedTensor(info, each.clone(), torch.zeros_like(each), gradient.clone(), rate, decay)
        for info, each, gradient in zip(INFOS, weights, gradients, strict=True)
    ]
    optimizer.step(tensors, number)
    assert all(torch.equal(tensor.published, each) for tensor, each in zip(tensors, weights, strict=True))
    return [each.unpublished for each in tensors]


def test_it_descends_a_bowl_in_every_tensor(name):
    optimizer, weights = OPTIMIZERS[name](INFOS), ones()
    for number in range(1, 101):
        weights = list(map(torch.add, weights, change_after(optimizer, number, weights, weights)))
    assert all(each.abs().max() < 0.3 for each in weights)


def test_its_state_is_all_that_it_remembers(name):
    torch.manual_seed(0)
    first, restored, fresh = (OPTIMIZERS[name](INFOS) for _ in range(3))
    for number in 1, 2, 3:
        change_after(first, number, ones(), list(map(torch.randn_like, ones())))
    for key, tensor in restored.state.items():
        tensor.copy_(first.state[key])
    expected, again, without = (change_after(each, 4, ones(), ones()) for each in (first, restored, fresh))
    assert all(map(torch.equal, expected, again)) and not all(map(torch.equal, expected, without))


def test_a_rate_of_zero_or_a_tensor_that_never_had_a_gradient_changes_nothing(name):
    zeros = list(map(torch.zeros_like, ones()))
    assert not any(map(torch.any, change_after(OPTIMIZERS[name](INFOS), 1, ones(), ones(), rate=0, decay=0.1)))
    assert not any(map(torch.any, change_after(OPTIMIZERS[name](INFOS), 1, ones(), zeros, decay=0.1)))


def test_weight_decay_pulls_towards_zero(name):
    plain, decayed = (change_after(OPTIMIZERS[name](INFOS), 1, ones(), ones(), decay=each) for each in (0, 1))
    assert all((each < other).all() for each, other in zip(decayed, plain, strict=True))
