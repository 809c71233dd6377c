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


def choose_precision(device: torch.device, wanted: str) -> str:
    """The type of the forward pass. Weights and gradients stay float32, so peers may differ in it."""
    if wanted != "auto":
        return wanted
    if device.type != "cuda":
        return "float32"
    major, _ = torch.cuda.get_device_capability(device)
    return "bfloat16" if major >= 8 else "float16" if major == 7 else "float32"  # older GPUs have no tensor cores


def is_out_of_memory(error: RuntimeError) -> bool:
    """Only CUDA has an error class for it."""
    text = str(error)
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in text or "can't allocate memory" in text
