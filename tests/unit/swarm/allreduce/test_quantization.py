import pytest
import torch

from swarmpulse.swarm.allreduce.peer.quantization import Uniform8Bit
from swarmpulse.swarm.dht import hivemind


@pytest.mark.parametrize("tensor", [torch.linspace(4, 6, 1000).view(10, 100), torch.zeros(7), torch.tensor([3.0])])
def test_a_tensor_survives_eight_bits(tensor):
    sent = Uniform8Bit().compress(tensor.clone(), None, allow_inplace=True)
    assert torch.allclose(hivemind.compression.deserialize_torch_tensor(sent), tensor, atol=0.01)
