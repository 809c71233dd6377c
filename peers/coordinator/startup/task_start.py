"""The starting weights and the data of a sparse run that trains its task's model."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
from loguru import logger

from swarmpulse.peers.coordinator.options import CoordinatorOptions
from swarmpulse.peers.coordinator.startup.task_check import check_paths
from swarmpulse.peers.training.data.corpus import prepare_corpus
from swarmpulse.peers.training.data.files import Splits
from swarmpulse.peers.training.data.reading import DataReader
from swarmpulse.peers.training.memory import RUNTIME, base_dtype, main_memory
from swarmpulse.peers.training.models.adapters import load_adapters, shared_part
from swarmpulse.peers.training.models.architecture import hub_commit
from swarmpulse.peers.training.models.blueprint import Blueprint
from swarmpulse.peers.training.models.end_of_turn import unreachable_end
from swarmpulse.peers.training.models.saved_model import SavedModel
from swarmpulse.peers.training.needs import coordinator_needs
from swarmpulse.peers.training.objectives import read_task_data
from swarmpulse.schemas.chain import Corpus, Start
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.schemas.stored import ADAPTER_FOLDER
from swarmpulse.schemas.task import Task
from swarmpulse.swarm.protocol.blobs import BlobStore
from swarmpulse.swarm.runtime.errors import ConfigError
from swarmpulse.swarm.runtime.logs import adopt_library_logs
from swarmpulse.swarm.runtime.progress_bar import format_size

_MOST_SENSIBLE_PASSES = 15


class TaskStart(NamedTuple):
    shared: torch.nn.Module
    files: dict[str, bytes]
    start: Start


def start_task(spec: RunSpec, options: CoordinatorOptions, store: BlobStore) -> TaskStart:
    """Load the starting model, then prepare the data. That can take long, so a bad model fails first."""
    adopt_library_logs()
    shared, blueprint, start = starting_model(spec.task, options.init_from)
    corpus = deal_out(blueprint, options, store)
    if corpus is not None:
        require_an_end(blueprint, has_chats=corpus.has_chats)
        warn_of_many_passes(spec, corpus.sequences)
    start = start.model_copy(update={"corpus": corpus})
    return TaskStart(shared, Blueprint(spec.task, start).files(), start)


def starting_model(task: Task, init_from: Path | None) -> tuple[torch.nn.Module, Blueprint, Start]:
    """Load the model to start from. Saved adapters that fit the task train on; any others are merged into the base."""
    saved = SavedModel.find(init_from) if init_from else None
    commit = hub_commit(task.model)
    if saved and (published := SavedModel(saved.folder / ADAPTER_FOLDER)).has_adapters_of(task.model, commit):
        with suppress(ConfigError):  # if they are for other layers, the merged weights will do
            return _model_from(task, published, commit)
    return _model_from(task, saved, commit)


def _model_from(task: Task, saved: SavedModel | None, commit: str | None) -> tuple[torch.nn.Module, Blueprint, Start]:
    continues = saved is not None and saved.has_adapters_of(task.model, commit)
    start = Start(commit=commit, own_weights=saved is not None and (not continues or saved.has_weights))
    blueprint = Blueprint(task, start)
    _require_memory(blueprint)
    choice = blueprint.task.model
    if saved is not None:
        saved.require_vocabulary(blueprint.tokenizer)
    with torch.random.fork_rng(devices=[]):  # leaves the caller's random state alone
        if saved is not None and start.own_weights:
            base = saved.base(blueprint.config) if continues else saved.merged(blueprint.config)
        else:
            base = blueprint.base(base_dtype(choice, torch.bfloat16))  # a frozen one is only checked here
        blueprint.unreachable_end = unreachable_end(blueprint, base)
        shared = shared_part(blueprint.with_adapters(base), choice)
    if saved is not None and continues and not load_adapters(shared, saved.folder):
        raise ConfigError(f"The adapters in {saved.folder} are for other layers. Give task.model.lora as it was then.")
    return shared, blueprint, start


def task_reading(blueprint: Blueprint, files: Splits) -> DataReader:
    return read_task_data(blueprint.task, files, blueprint.tokenizer, blueprint.vocabulary)


def is_dealt(task: Task, reading: DataReader, epochs: float | None) -> bool:
    if not task.coordinator_steps or task.data.source == "files":
        return False
    if reading.dataset is None or reading.dataset.is_small():
        return True
    if task.evaluation or epochs:
        raise ConfigError(
            f"{task.data.name} is over 1 GiB, so each peer streams it, and nothing can be held out or counted. "
            'Remove task.evaluation and epochs, or download the files that you want and use source = "organiser".'
        )
    logger.info("{} is over 1 GiB, so each peer streams it by itself.", task.data.name)
    return False


def deal_out(blueprint: Blueprint, options: CoordinatorOptions, store: BlobStore) -> Corpus | None:
    reading = task_reading(blueprint, check_paths(blueprint.task, options))
    return prepare_corpus(reading, blueprint.task, store) if is_dealt(blueprint.task, reading, options.epochs) else None


def require_an_end(blueprint: Blueprint, *, has_chats: bool) -> None:
    if has_chats and blueprint.unreachable_end is not None:
        raise ConfigError(
            f"This model has never learnt {blueprint.unreachable_end!a:.40}, with which its template ends an answer. "
            "Adapters cannot teach it, so it would never stop. Name its instruct version, or remove task.model.lora."
        )


def planned_passes(spec: RunSpec, sequences: int) -> float | None:
    """The passes that the run will make over `sequences` sequences before it reaches its first target, if any."""
    samples = [spec.max_samples, spec.max_steps and spec.max_steps * spec.task.target_batch_size]
    return min(filter(None, [spec.epochs, *(each / sequences for each in samples if each)]), default=None)


def warn_of_many_passes(spec: RunSpec, sequences: int) -> None:
    """Warn of a run that will overfit its data, unless that is the built-in text, which is only for trying out."""
    passes = planned_passes(spec, sequences) or 0
    if passes > _MOST_SENSIBLE_PASSES and spec.task.data.source != "builtin":
        logger.warning(
            "This run will make {:,.0f} passes over its {:,} sequences, so the model will learn them by heart and "
            "forget other things. 1 to 10 are usual: set epochs, or bring more data.",
            passes,
            sequences,
        )


def _require_memory(blueprint: Blueprint) -> None:
    needed, _ = coordinator_needs(blueprint, 0, checks=blueprint.task.data.source != "files")
    if RUNTIME + 8 * blueprint.trainable_parameters > main_memory():
        raise ConfigError(
            f"This model needs about {needed / 2**30:,.1f} GiB of main memory on its coordinator, and this machine "
            f"allows {main_memory() / 2**30:.1f} GiB. Use task.model.lora, or a larger machine."
        )
    if needed > main_memory():
        logger.warning("The coordinator may need {} of memory, which is more than it has.", format_size(needed))
