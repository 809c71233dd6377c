"""How much memory a model takes to train, and how much this machine has. docs/tasks.md gives the arithmetic."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import psutil
import torch

from swarmpulse.schemas.task import ModelChoice
from swarmpulse.swarm.methods import method_of

if TYPE_CHECKING:
    from swarmpulse.peers.training.models.blueprint import Blueprint

RUNTIME = 550_000_000  # Python, PyTorch, transformers and the network's processes
GPU_RUNTIME = 400_000_000  # the driver's context
_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_LOGIT_BYTES = 12  # float32 log-probabilities, their gradient, and the logits' gradient


class Footprint(NamedTuple):
    """The bytes that training takes on the device, by what they hold."""

    weights: int
    """The weights, their gradients and, in a sparse run, the error buffer."""
    layer: int
    """The activations of one sequence in one layer."""
    layer_input: int
    layers: int
    logits: int

    def total(self, micro_batch: int, *, checkpointing: bool) -> int:
        kept = self.layers * self.layer_input + 2 * self.layer if checkpointing else self.layers * self.layer
        return self.weights + micro_batch * (kept + self.logits)


def footprint(blueprint: "Blueprint", dtype: torch.dtype) -> Footprint:
    """Estimates the device memory for training, with a forward pass in `dtype`."""
    task = blueprint.task
    config = blueprint.config.get_text_config(decoder=True)
    hidden = getattr(config, "hidden_size", 1024)
    inner = getattr(config, "intermediate_size", None) or 4 * hidden
    inner = max(inner) if isinstance(inner, list) else inner
    trained = blueprint.trainable_parameters
    weights = 8 * trained + method_of(task).costs(task, trained).device_memory
    values = 10 * hidden + 5 * inner
    if task.model.lora:
        weights += blueprint.parameters * base_dtype(task.model, dtype).itemsize
    elif dtype != torch.float32:
        weights += blueprint.parameters * dtype.itemsize  # autocast's copy
    return Footprint(
        weights=weights,
        layer=blueprint.longest_sequence * values * (4 if dtype == torch.float32 else 3),  # norms stay float32
        layer_input=blueprint.longest_sequence * hidden * 4,
        layers=getattr(config, "num_hidden_layers", 1),
        logits=blueprint.longest_sequence * config.vocab_size * _LOGIT_BYTES,
    )


def base_dtype(choice: ModelChoice, dtype: torch.dtype) -> torch.dtype:
    """The dtype to load the base model in: `dtype` if it is frozen, but float32 if peers compare its exact bits."""
    return dtype if choice.lora and choice.has_hub_weights else torch.float32


def main_memory() -> int:
    """The machine's RAM in bytes, or the cgroup limit of a container or a scheduler if that is lower."""
    limits = [psutil.virtual_memory().total]
    with suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            root, name = (_CGROUPS / "memory", "memory.limit_in_bytes") if controllers else (_CGROUPS, "memory.max")
            for each in (Path(group), *Path(group).parents) if controllers in ("", "memory") else ():
                with suppress(OSError, ValueError):  # no such file, or "max"
                    limits.append(int((root / each.relative_to("/") / name).read_text()))
    return min(limits)


def device_memory(device: torch.device, gpu_cap: int | None = None) -> int:
    """The bytes that training may use on `device`. Call it before the model is built."""
    if gpu_cap is not None and device.type != "cpu":
        return min(gpu_cap, device_memory(device))
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    return min(main_memory() - RUNTIME, psutil.virtual_memory().available)
