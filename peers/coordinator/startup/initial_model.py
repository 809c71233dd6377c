"""Making step 0 of a sparse run that its owner starts, or finding the steps that it has."""

import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from loguru import logger

from swarmpulse.peers.coordinator.options import CoordinatorOptions
from swarmpulse.schemas.chain import ModelInfo, Start
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.schemas.task import Task
from swarmpulse.swarm.protocol.blobs import digest_of
from swarmpulse.swarm.protocol.identity import Identity
from swarmpulse.swarm.rounds.chain.chain import begin_chain, describe_model
from swarmpulse.swarm.rounds.chain.files import blobs_in, stored_head
from swarmpulse.swarm.rounds.chain.group_settings import own_settings, wishes_in
from swarmpulse.swarm.rounds.chain.tensors import ModelParts, split_model
from swarmpulse.swarm.rounds.codecs import step_codec
from swarmpulse.swarm.rounds.updates import usual_update_size
from swarmpulse.swarm.runtime.errors import ConfigError
from swarmpulse.swarm.runtime.files import flush_to_disk
from swarmpulse.swarm.runtime.progress_bar import format_size
from swarmpulse.swarm.sync.kept_models import CHAIN_FOLDER
from swarmpulse.swarm.sync.step_driver import parameters_in


def prepare_chain(
    state_dir: Path, signer: Identity, spec: RunSpec, options: CoordinatorOptions, steps_taken: int, recovered: bool
) -> Start | None:
    """Keep the stored chain, or make step 0. One with steps is never replaced. `steps_taken` is from the database."""
    model = options.model
    folder = state_dir / CHAIN_FOLDER
    head = stored_head(folder)
    if head is None and (steps_taken or recovered):
        if spec.standbys:
            logger.warning("{} is missing, so the run's steps are fetched from a standby.", folder)
            return None
        if recovered:  # a new step 0 would replace the weights that peers hold
            logger.warning(
                "{} is missing, so only the peers still have the model, and they rest. Restore that folder and start "
                "again, or have them save it with `swarmpulse stop`.",
                folder,
            )
            return None
        raise ConfigError(f"{folder} is missing, and it held the run's model at step {steps_taken:,}. Restore it.")
    task = _task_digest(spec.task)
    info = blobs_in(folder).get_message(head.model, ModelInfo) if head else None
    has_begun = head is not None and bool(head.step or head.rollback)
    if head is not None and has_begun and head.instance != spec.instance:
        raise ConfigError(f"{folder} holds the steps of another run. Move it away, or choose another --state_dir.")
    if head is not None and info is not None and head.instance == spec.instance:
        if model is not None and has_begun:
            parts = _parts_of(model, options.params)
            parts.check_against(info)
            wishes_in(own_settings(options.params or ()), parts.trained, info.parameters, spec.optimizer)
        has_other_inputs = _inputs(options) not in (None, info.inputs)
        if has_begun and has_other_inputs and options.data_files:
            logger.info("The run keeps the data as it was at its start. For other data, start anew with --init_from.")
        if has_begun or (model is None and not has_other_inputs and (spec.own_model or info.task == task)):
            _log_traffic(info)
            return info.start
    if model is None and spec.own_model:
        raise ConfigError(f"{folder} is missing. Start this run again with coordinate(model=...).")
    if options.init_from is not None and options.init_from.resolve().is_relative_to(state_dir.resolve()):
        raise ConfigError("--init_from is in this run's own folder. Give the new run another --run_id and --state_dir.")
    try:
        info = _begin(folder, signer, spec, options, task)
    except OSError as error:
        raise ConfigError(f"Cannot write to {folder}: {error.strerror}. Check the free space.") from None
    _log_traffic(info)
    return info.start


def _begin(folder: Path, signer: Identity, spec: RunSpec, options: CoordinatorOptions, task: str) -> ModelInfo:
    """Build step 0 in a draft folder, then swap it in, so that the old chain stays if the new settings fail."""
    draft = folder.with_name(f".{folder.name}")
    shutil.rmtree(draft, ignore_errors=True)
    try:
        model = options.model
        files: dict[str, bytes] = {}
        start = None
        if model is None:
            from swarmpulse.peers.coordinator.startup.task_start import start_task  # imports transformers

            model, files, start = start_task(spec, options, blobs_in(draft))
        parts = _parts_of(model, options.params)
        own = own_settings(options.params or ())
        info = describe_model(blobs_in(draft), parts, files, task, own, spec.optimizer.learning_rate)
        info = info.model_copy(update={"start": start, "inputs": _inputs(options)})
        begin_chain(draft, signer, spec.instance, parts, info, time.time())
        shutil.rmtree(folder, ignore_errors=True)
        draft.rename(folder)
        flush_to_disk(folder.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return info


def _task_digest(task: Task) -> str:
    """The task's digest. Step 0 stores it, so it must stay stable: format 2's JSON, plus later keys only if set."""
    stored = task.tuned(Task().tunables).model_copy(update={"compression": "sparse"})
    later: dict[str, Any] = {
        "objective": task.objective == "sft",
        "optimizer": {"name": task.optimizer.name == "adamw"},
    }
    return digest_of([stored.model_dump_json(exclude_none=True, exclude=later, warnings=False).encode()])


def _inputs(options: CoordinatorOptions) -> str | None:
    """A digest of the input files' paths, sizes and times. None if none are named or left: the run has its own copy."""
    with suppress(ConfigError, OSError):
        splits = options.splits()
        paths = [*splits.train, *splits.validation, *filter(None, [options.init_from])]
        marks = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
        return digest_of([ascii(marks).encode()]) if marks else None
    return None


def _parts_of(model: torch.nn.Module, groups: list[Any] | None) -> ModelParts:
    trainable = [each for each in model.parameters() if each.requires_grad]
    return split_model(model, trainable if groups is None else parameters_in(groups))


def _log_traffic(info: ModelInfo) -> None:
    logger.info(
        "Sparse rounds on {:,} parameters: for each step, a peer uploads {} and downloads {}.",
        info.size,
        format_size(usual_update_size(info)),
        format_size(step_codec(info.parameters).max_size),
    )
