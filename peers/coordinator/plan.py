"""What a config's run will take. It makes the coordinator's checks, and starts nothing."""

import time
from pathlib import Path
from typing import Any, NamedTuple

import torch

from swarmpulse.peers.coordinator.options import CoordinatorOptions
from swarmpulse.peers.coordinator.spec_draft import next_spec
from swarmpulse.peers.coordinator.task_start import is_dealt, starting_model, task_reading
from swarmpulse.peers.data.files import find_files
from swarmpulse.peers.data.held_out import HELD_OUT_SHARE
from swarmpulse.peers.data.survey import Survey, survey
from swarmpulse.peers.training.blueprint import Blueprint
from swarmpulse.peers.training.memory import GPU_RUNTIME
from swarmpulse.peers.training.needs import Needs, coordinator_needs, volunteer_needs
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.schemas.text import printable
from swarmpulse.swarm.runtime.errors import ConfigError
from swarmpulse.swarm.runtime.logs import adopt_library_logs
from swarmpulse.swarm.runtime.progress_bar import format_size

_SHOWN = 1200  # characters of the example


class Plan(NamedTuple):
    spec: RunSpec
    blueprint: Blueprint
    data: Survey | None
    """None if each volunteer brings their own."""
    on_cpu: Needs
    on_gpu: Needs
    coordinator_memory: int
    coordinator_disk: int

    def figures(self) -> dict[str, Any]:
        data = self.data
        return {
            "parameters": self.blueprint.parameters,
            "trainable_parameters": self.blueprint.trainable_parameters,
            **{name: getattr(data, name, None) for name in ("documents", "tokens", "sequences", "skipped", "example")},
            "upload_bytes_per_step": self.on_cpu.upload_per_step,
            "download_bytes_per_step": self.on_cpu.download_per_step,
            "download_bytes": self.on_cpu.download,
            "memory_bytes": self.on_cpu.memory,
            "gpu_memory_bytes": GPU_RUNTIME + self.on_gpu.device_memory,
            "least_gpu_memory_bytes": GPU_RUNTIME + self.on_gpu.least_device_memory,
            "disk_bytes": self.on_cpu.disk,
            "coordinator_memory_bytes": self.coordinator_memory,
            "coordinator_disk_bytes": self.coordinator_disk,
        }

    def describe(self) -> str:
        task = self.spec.task
        size = {name: format_size(value) for name, value in self.figures().items() if "bytes" in name}
        lines = [
            f"Model        {task.model.name or self.blueprint.config.model_type}: {self.blueprint.parameters:,} "
            f"parameters, and {self.blueprint.trainable_parameters:,} to train",
            *self._data_lines(),
            f"Volunteer    first downloads {size['download_bytes']}, and keeps {size['disk_bytes']} on disk",
            f"             sends {size['upload_bytes_per_step']} and gets {size['download_bytes_per_step']} a step",
            f"             needs {size['memory_bytes']} of memory on a CPU, or {size['gpu_memory_bytes']} on a GPU "
            f"({size['least_gpu_memory_bytes']} at a slower pace)",
            f"Coordinator  needs {size['coordinator_memory_bytes']} of memory and up to "
            f"{size['coordinator_disk_bytes']} of disk",
        ]
        if task.is_sparse:
            lines.append("             carries each volunteer's traffic, less what bootstrap nodes pass on")
        if self.data is not None:
            lines += ["", "An example, as the model will read it:", "", *_shown(self.data.example)]
        if self.data is not None and self.data.learnt != self.data.example:
            lines += ["", "Of that, it learns:", "", *_shown(self.data.learnt)]
        return "\n".join(lines)

    def _data_lines(self) -> list[str]:
        data = self.data
        if data is None:
            return ["Data         each volunteer's own. Try some with --data"]
        if data.documents is None or data.tokens is None or data.sequences is None:
            return ["Data         is streamed from the hub by each volunteer"]
        about = "" if data.is_exact else "about "
        task = self.spec.task
        held_out = min(task.evaluation.samples, data.sequences // HELD_OUT_SHARE) if task.evaluation else 0
        steps = (data.sequences - held_out) / task.target_batch_size
        aside = f"about {held_out:,} sequences are held out, and " if held_out else ""
        passes = (
            f", so {self.spec.max_steps:,} steps make {self.spec.max_steps / steps:,.1f} passes"
            if self.spec.max_steps
            else ""
        )
        return [
            f"Data         {data.documents:,} documents and {about}{data.tokens:,} tokens, in {data.sequences:,} "
            f"sequences; {sum(data.skipped.values()):,} rows skipped",
            f"             {aside}a pass takes {steps:,.1f} steps{passes}",
        ]


def make_plan(options: CoordinatorOptions, own_files: list[Path]) -> Plan:
    """Raises `ConfigError` where the coordinator would."""
    adopt_library_logs()
    spec = next_spec(options, options.run_id or "run", None, {}, time.time())
    task = spec.task
    if own_files and task.data.source != "files":
        raise ConfigError('--data is for a task with source = "files". This one names its data itself.')
    find_files([*options.data_files, *own_files])
    _, blueprint, _ = starting_model(task, options.init_from)
    data = None
    stored = 0
    if task.data.source != "files" or own_files:
        reading = task_reading(blueprint, own_files or options.data_files)
        dealt = is_dealt(task, reading)
        data = survey(reading, blueprint.tokenizer, is_endless=reading.dataset is not None and not dealt)
        blueprint.longest_sequence = reading.encoder.longest
        stored = data.stored_bytes if dealt else 0
    on_cpu = volunteer_needs(blueprint, torch.device("cpu"), torch.float32)
    on_gpu = volunteer_needs(blueprint, torch.device("cuda"), torch.bfloat16)
    needs = coordinator_needs(blueprint, stored, checks=bool(stored and options.check_share))
    return Plan(spec, blueprint, data, on_cpu, on_gpu, *needs)


def _shown(text: str) -> list[str]:
    short = text[:_SHOWN] + " ..." * (len(text) > _SHOWN)
    return [f"    {printable(line.expandtabs(4))}".rstrip() for line in short.rstrip().split("\n")]
