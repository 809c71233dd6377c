"""`swarmpulse plan`: estimates what a config's run will need. It makes the coordinator's checks, and starts nothing."""

import time
from pathlib import Path
from typing import Any, NamedTuple

import torch

from swarmpulse.peers.coordinator.options import CoordinatorOptions
from swarmpulse.peers.coordinator.startup.spec_draft import next_spec
from swarmpulse.peers.coordinator.startup.task_check import check_paths
from swarmpulse.peers.coordinator.startup.task_start import (
    is_dealt,
    planned_passes,
    require_an_end,
    starting_model,
    task_reading,
    warn_of_many_passes,
)
from swarmpulse.peers.training.data.encoding import TextSpan
from swarmpulse.peers.training.data.files import find_splits
from swarmpulse.peers.training.data.survey import DataSummary, survey
from swarmpulse.peers.training.memory import GPU_RUNTIME
from swarmpulse.peers.training.models.blueprint import Blueprint
from swarmpulse.peers.training.needs import PeerResources, coordinator_needs, volunteer_needs
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.schemas.text import printable
from swarmpulse.swarm.runtime.errors import ConfigError
from swarmpulse.swarm.runtime.logs import adopt_library_logs
from swarmpulse.swarm.runtime.progress_bar import format_size

_SHOWN = 600  # characters of each stretch of the example
_MARKS = "\u27e6\u27e7"
_INDENT = " " * 13
_AMOUNTS = ("documents", "held_out_documents", "tokens", "sequences")


class Plan(NamedTuple):
    spec: RunSpec
    blueprint: Blueprint
    data: DataSummary | None
    """None if each volunteer brings their own data."""
    is_streamed: bool
    on_cpu: PeerResources
    on_gpu: PeerResources
    coordinator_memory: int
    coordinator_disk: int

    def figures(self) -> dict[str, Any]:
        data = self.data
        return {
            "parameters": self.blueprint.parameters,
            "trainable_parameters": self.blueprint.trainable_parameters,
            **{name: None if self.is_streamed else getattr(data, name, None) for name in _AMOUNTS},
            **{name: getattr(data, name, None) for name in ("row_types", "skipped", "dropped")},
            "example": data and "".join(each.text for each in data.example),
            "learnt": data and [each.text for each in data.example if each.is_learnt],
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
        if task.coordinator_steps:
            lines.append("             carries each volunteer's traffic, less what bootstrap nodes pass on")
        if self.data is not None:
            title = (
                f"A row that will be trained on, as the model will read it. It learns what is in {' '.join(_MARKS)}:"
            )
            lines += ["", title, "", *_shown(self.data.example)]
        return "\n".join(lines)

    def _data_lines(self) -> list[str]:
        data = self.data
        if data is None:
            return ["Data         each volunteer's own. Try some with --data"]
        files = [_INDENT + line for line in data.files]
        if self.is_streamed:
            return ["Data         is streamed from the hub by each volunteer", *files]
        about = "" if data.is_exact else "about "
        trained = data.sequences - data.held_out_sequences
        steps = trained / self.spec.task.target_batch_size
        aside = (
            f"{data.held_out_documents:,} documents are held out, and {data.held_out_sequences:,} sequences evaluated"
        )
        passes = planned_passes(self.spec, trained)
        whole = f", and the run's {round(passes, 2):,g} take about {passes * steps:,.0f}" if passes else ""
        return [
            f"Data         {data.documents:,} documents and {about}{data.tokens:,} tokens, in {data.sequences:,} "
            f"sequences; {sum(data.skipped.values()):,} rows skipped",
            *files,
            *([_INDENT + aside] if data.held_out_documents or data.held_out_sequences else []),
            f"{_INDENT}a pass takes {steps:,.1f} steps{whole}",
        ]


def make_plan(options: CoordinatorOptions, own_files: list[Path]) -> Plan:
    """Reads the config's model and data. Raises `ConfigError` wherever starting the coordinator would."""
    adopt_library_logs()
    spec = next_spec(options, options.run_id or "run", None, {}, time.time())
    task = spec.task
    if own_files and task.data.source != "files":
        raise ConfigError('--data is for a task with source = "files". This one names its data itself.')
    files = find_splits(own_files) if own_files else check_paths(task, options)
    _, blueprint, _ = starting_model(task, options.init_from)
    data = None
    stored = 0
    is_streamed = False
    if task.data.source != "files" or own_files:
        reading = task_reading(blueprint, files)
        dealt = is_dealt(task, reading, spec.epochs)
        is_streamed = reading.dataset is not None and not dealt
        data = survey(reading, is_endless=is_streamed)
        blueprint.longest_sequence = reading.encoder.longest
        require_an_end(blueprint, has_chats=reading.encoder.has_chats)
        if dealt:
            stored = data.stored_bytes
            warn_of_many_passes(spec, data.sequences - data.held_out_sequences)
    on_cpu = volunteer_needs(blueprint, torch.device("cpu"), torch.float32)
    on_gpu = volunteer_needs(blueprint, torch.device("cuda"), torch.bfloat16)
    needs = coordinator_needs(blueprint, stored, checks=bool(stored and options.check_share))
    return Plan(spec, blueprint, data, is_streamed, on_cpu, on_gpu, *needs)


def _shown(example: list[TextSpan]) -> list[str]:
    marked = ""
    for text, is_learnt in example:
        short = text if len(text) <= _SHOWN else f"{text[: _SHOWN // 2]} ... {text[-_SHOWN // 2 :]}"
        marked += short.join(_MARKS) if is_learnt else short
    return [f"    {printable(line.expandtabs(4))}".rstrip() for line in marked.rstrip().split("\n")]
