"""What importing hivemind needs of PyTorch."""

import subprocess
import sys

WITHOUT_TORCHSCRIPT = """
import torch
vars(torch.jit).pop("script", None)
import swarmpulse.swarm.allreduce.peer.optimizer
from hivemind.utils.math import orthogonalize_
matrix = torch.randn(8, 2)
orthogonalize_(matrix)
print(torch.allclose(matrix.T @ matrix, torch.eye(2), atol=1e-4), hasattr(torch.jit, "script"))
"""


def test_a_pytorch_without_torchscript_works_and_is_left_as_it_was():
    result = subprocess.run([sys.executable, "-c", WITHOUT_TORCHSCRIPT], capture_output=True, text=True, timeout=120)
    assert result.stdout.split() == ["True", "False"], result.stderr
