"""The device that a peer trains on."""

import torch

from swarmpulse.swarm.errors import ConfigError, gist


def choose_device(wanted: str | None) -> torch.device:
    if wanted is None:
        return torch.device("cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "cpu")
    try:
        torch.zeros(1, device=wanted).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ConfigError(f"--device {wanted!r:.40} cannot be used: {gist(error)}. Try --device cpu.") from None
    return torch.device(wanted)
