"""Names and logs the hardware that a process trains on."""

from typing import TYPE_CHECKING

from loguru import logger

from swarmpulse.swarm.runtime.rank import rank, world_size

if TYPE_CHECKING:
    import torch


def describe(device: "torch.device") -> str:
    import torch

    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def log_hardware(device: object = None, precision: object = None) -> None:
    """Log the rank, device and precision. Omitted ones show PyTorch's default, since probing would initialise CUDA."""
    import torch

    logger.bind(all_ranks=True).info(
        "Rank {} of {}, device {}, {} GPUs, precision {}.",
        rank(),
        world_size(),
        device or f"{torch.get_default_device()} by default",
        torch.cuda.device_count(),
        str(precision or torch.get_default_dtype()).removeprefix("torch."),
    )
