"""Estimates of the memory, disk and traffic that a run needs, for a volunteer and for the coordinator."""

import shutil
from pathlib import Path
from typing import NamedTuple

import torch

from swarmpulse.peers.training.memory import RUNTIME, base_dtype, device_memory, footprint, main_memory
from swarmpulse.peers.training.models.blueprint import Blueprint
from swarmpulse.swarm.methods import method_of
from swarmpulse.swarm.runtime.errors import ConfigError
from swarmpulse.swarm.runtime.progress_bar import format_size

_HELPER_RUNTIME = 400_000_000  # of an evaluation or check subprocess, which has no network and shares its libraries


class PeerResources(NamedTuple):
    """The resources that a volunteer needs, in bytes, at a micro-batch size of one."""

    download: int
    memory: int
    """Main memory."""
    device_memory: int
    least_device_memory: int
    """The device memory needed with gradient checkpointing."""
    disk: int
    upload_per_step: int
    download_per_step: int

    def describe(self, device: torch.device) -> str:
        on_device = "" if device.type == "cpu" else f"{format_size(self.device_memory)} of GPU memory, "
        return (
            f"{on_device}{format_size(self.memory)} of memory, {format_size(self.disk)} of disk, a first download of "
            f"{format_size(self.download)}, and for each step {format_size(self.upload_per_step)} up and "
            f"{format_size(self.download_per_step)} down"
        )


def volunteer_needs(blueprint: Blueprint, device: torch.device, dtype: torch.dtype) -> PeerResources:
    task = blueprint.task
    used = footprint(blueprint, dtype)
    on_device = used.total(1, checkpointing=False)
    loading = blueprint.parameters * base_dtype(task.model, dtype).itemsize
    memory = RUNTIME + (on_device if device.type == "cpu" else loading)
    costs = method_of(task).costs(task, blueprint.trainable_parameters)
    checkpoint = _shared_bytes(blueprint) + costs.optimizer_state
    return PeerResources(
        download=hub_bytes(blueprint) + _shared_bytes(blueprint) * blueprint.has_own_weights,
        memory=memory + costs.main_memory,
        device_memory=on_device,
        least_device_memory=used.total(1, checkpointing=True),
        disk=hub_bytes(blueprint) + 2 * checkpoint,  # the old checkpoint stays until the new one is complete
        upload_per_step=costs.upload_per_step,
        download_per_step=costs.download_per_step,
    )


def coordinator_needs(blueprint: Blueprint, data_bytes: int, *, checks: bool) -> tuple[int, int]:
    """The coordinator's peak memory and disk use, in bytes."""
    task = blueprint.task
    trained = blueprint.trainable_parameters
    costs = method_of(task).costs(task, trained)
    if not costs.coordinator_memory:  # the coordinator never holds the model
        return RUNTIME, hub_bytes(blueprint)
    starting = blueprint.parameters * base_dtype(task.model, torch.bfloat16).itemsize
    evaluating = _HELPER_RUNTIME + 4 * blueprint.parameters + footprint(blueprint, torch.float32).logits
    checking = _HELPER_RUNTIME + footprint(blueprint, torch.float32).total(1, checkpointing=False) - costs.device_memory
    memory = RUNTIME + max(starting, costs.coordinator_memory + evaluating * bool(task.evaluation) + checking * checks)
    frozen = _shared_bytes(blueprint) - 4 * trained
    return memory, hub_bytes(blueprint) + data_bytes + costs.coordinator_disk + 4 * frozen


def hub_bytes(blueprint: Blueprint) -> int:
    stored = blueprint.config.dtype if isinstance(blueprint.config.dtype, torch.dtype) else torch.float32
    return blueprint.parameters * stored.itemsize if blueprint.task.model.has_hub_weights else 0


def require_room(needs: PeerResources, device: torch.device, folder: Path, gpu_cap: int | None = None) -> str | None:
    """Raises `ConfigError` if the model cannot fit. Returns a warning if it is tight."""
    saving = needs.device_memory - needs.least_device_memory if device.type == "cpu" else 0
    if (least := needs.memory - max(0, saving)) > main_memory():
        raise ConfigError(
            f"This run's model needs at least {least / 2**30:,.1f} GiB of main memory, and this machine allows "
            f"{main_memory() / 2**30:.1f} GiB. Join from a larger machine, or give its container more."
        )
    if needs.least_device_memory > (memory := device_memory(device, gpu_cap)):
        advice = "Raise --max_gpu_memory" if memory == gpu_cap else "Close other programs"
        return (
            f"This run's model needs about {format_size(needs.least_device_memory)} on {device}, where "
            f"{format_size(memory)} are free. {advice}, or try another --device."
        )
    free = shutil.disk_usage(next(each for each in (folder, *folder.parents) if each.exists())).free
    if needs.disk > free:
        return f"This run needs about {format_size(needs.disk)} of disk, and {folder} has {format_size(free)} free."
    return None


def _shared_bytes(blueprint: Blueprint) -> int:
    choice = blueprint.task.model
    return 4 * (
        blueprint.trainable_parameters + (blueprint.parameters if choice.lora and not choice.has_hub_weights else 0)
    )
