import random

import numpy
import torch


def set_random_seed(seed: int) -> None:
    """Seed Python, NumPy and PyTorch, on every device. Peers that average need different data: see `Peer.seed`."""
    random.seed(seed)
    numpy.random.seed(seed % 2**32)
    torch.manual_seed(seed)
