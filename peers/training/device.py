"""The device that a peer trains on."""

import re

import torch

from swarmpulse.swarm.runtime.errors import ConfigError, gist


def choose_device(wanted: str | None) -> torch.device:
    """The wanted or best device, tested with a computation: a GPU too old for PyTorch's build still holds tensors."""
    name = wanted or ("cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "cpu")
    try:
        device = torch.device(name)
        if device.type == "cuda" and torch.cuda.is_available():
            _require_kernels(device)
        torch.ones(2, device=device).add(1).sum().item()
    except (RuntimeError, AssertionError, ImportError) as error:
        subject = f"--device {wanted!r:.40}" if wanted else f"The device {name}"
        raise ConfigError(f"{subject} cannot be used: {gist(error)}. Try --device cpu.") from None
    return device


def _require_kernels(device: torch.device) -> None:
    """Raises if PyTorch has no kernels for this GPU. An "sm" build runs within its generation, PTX on any later GPU."""
    major, minor = torch.cuda.get_device_capability(device)
    builds = [found for each in torch.cuda.get_arch_list() if (found := re.match(r"(sm|compute)_(\d+)(\d)", each))]
    fitting = [each for each in builds if (int(each[2]), int(each[3])) <= (major, minor)]
    if not builds or any(each[1] == "compute" or int(each[2]) == major for each in fitting):
        return
    age, build = ("new", "a newer") if fitting else ("old", "an older")
    raise ConfigError(
        f"This GPU, of compute capability {major}.{minor}, is too {age} for the installed PyTorch {torch.__version__}. "
        f"Install its build for {build} CUDA from pytorch.org, or use --device cpu."
    )


def cap_gpu_memory(device: torch.device, size: int) -> None:
    """Limits PyTorch to `size` bytes of GPU memory, so the micro-batch shrinks to fit. The driver takes some on top."""
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, size / total), device.index)
    elif device.type == "mps":
        torch.mps.set_per_process_memory_fraction(min(1.0, size / torch.mps.recommended_max_memory()))


def choose_precision(device: torch.device, wanted: str, *, frozen_base: bool = False) -> str:
    """The name of the forward pass's dtype. Weights and gradients stay float32, so each peer may choose its own."""
    if wanted != "auto":
        return wanted
    if device.type == "mps" and frozen_base:
        return "bfloat16" if torch.backends.mps.is_macos_or_newer(14, 0) else "float32"
    if device.type != "cuda":
        return "float32"
    major, _ = torch.cuda.get_device_capability(device)
    if major >= 8:
        return "bfloat16"
    return "float16" if major == 7 or frozen_base else "float32"  # older GPUs gain no speed, only room


def is_out_of_memory(error: RuntimeError) -> bool:
    """Whether an allocation failed. Only CUDA has an error class for that, so the message is checked too."""
    text = str(error)
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in text or "can't allocate memory" in text
