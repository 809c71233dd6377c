"""The run spec that follows from a coordinator's settings."""

import json
import secrets
from collections.abc import Iterator, Mapping
from typing import Any

from swarmpulse.peers.coordinator.options import CoordinatorOptions
from swarmpulse.schemas.durations import format_duration
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.schemas.task import SETTINGS, Task
from swarmpulse.swarm.control.schedule import with_stretched_schedule
from swarmpulse.swarm.control.time_limit import default_pre_terminate_time
from swarmpulse.swarm.protocol.records import encode
from swarmpulse.swarm.runtime.errors import ConfigError

_MAX_TASK_SIZE = 30_000  # the rest of a spec's record is for its lists


def next_spec(
    options: CoordinatorOptions, run_id: str, old: RunSpec | None, given_before: Mapping[str, Any], now: float
) -> RunSpec:
    """A new run's spec, or the stored one with whatever was given anew. It lacks only its contact and revision.

    What was `given_before` is not new: a service that restarts with its old flags must undo no extension or tuning.
    """
    given = {key: value for key, value in options.spec_settings().items() if given_before.get(key) != value}
    if old is not None and given.get("invite_only", old.invite_only) != old.invite_only:
        raise ConfigError("--invite_only is fixed when a run is created. Start a new run with another --run_id.")
    _check_admission(options, old)
    if options.time_limit and not (old and old.time_limit):
        given.setdefault("pre_terminate_time", default_pre_terminate_time(options.time_limit))
    spec = old or RunSpec(run_id=run_id, instance=secrets.token_hex(8), revision=1, started_at=now)
    if old is None and options.stall_timeout:  # a short timeout needs frequent reports to be judged by
        given.setdefault("report_period", max(0.05, min(spec.report_period, options.stall_timeout / 4)))
        given.setdefault("refresh_period", min(spec.refresh_period, given["report_period"]))
    if old is not None and options.task is not None:
        unchanged = [name for name, value in options.task.tunables.items() if given_before.get(name) == value]
        given["task"] = options.task.tuned({name: old.task.tunables[name] for name in unchanged})
    if options.task is not None:
        given["task"] = _with_method(_with_text_field(given["task"], old), old.task if old else None)
    spec = spec.model_copy(update=given)
    if options.model is not None or spec.own_model:
        spec = _with_own_model(spec, options.task)
    if spec.task.coordinator_steps:  # sparse rounds ignore compression, so changing it must not change the task
        spec = spec.model_copy(update={"task": spec.task.model_copy(update={"compression": "none"})})
    spec = _with_schedule_length(spec, old)
    if old is None:
        spec = spec.model_copy(update={"left_open": dict.fromkeys(SETTINGS)})
    else:
        spec = with_stretched_schedule(spec, old)
    spec = spec.chosen(options.chosen_for_optimizer())
    _check(spec)
    _check_features(spec, options)
    return spec


def differences(name: str, old: Any, new: Any) -> Iterator[str]:
    """Describe each difference between two settings, or two tables of them, in words."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from differences(f"{name}.{key}", old.get(key), new.get(key))
    elif old != new:
        was, now = ("unset" if each is None else json.dumps(each) for each in (old, new))
        yield f"{name} was {was:.200} and is now {now:.200}"


def _check_admission(options: CoordinatorOptions, old: RunSpec | None) -> None:
    if options.public and (options.invite_only or (old and old.invite_only)):
        raise ConfigError("--public and --invite_only contradict each other. Give one.")
    if old is not None and not old.invite_only and options.public not in (None, old.key_mark is None):
        raise ConfigError(
            f"Run {old.run_id} was created {'with a key' if old.key_mark else 'public'}, and --public is fixed then. "
            "Start a new run with another --run_id, and --init_from this one."
        )


def _with_text_field(task: Task, old: RunSpec | None) -> Task:
    """Fill in the default `text_field` if the stored task has it: formats 1 and 2 wrote it out, and configs do not."""
    data = task.data.model_copy(update={"text_field": task.data.text_field or "text"})
    if old and (old.task.model, old.task.data) == (task.model, data):
        return task.model_copy(update={"data": data})
    return task


def _with_method(task: Task, old: Task | None) -> Task:
    """Choose the sync method if unset. A task that names a model or data is sparse, unless its stored run is not."""
    if "sync" in task.model_fields_set:
        return task
    if old is not None and (old.model, old.data) == (task.model, task.data):
        return task.as_sparse() if old.coordinator_steps else task
    return task.as_sparse() if task.model_fields_set & {"model", "data"} else task


def _with_own_model(spec: RunSpec, given: Task | None) -> RunSpec:
    if given is not None and "sync" in given.model_fields_set and not given.coordinator_steps:
        raise ConfigError(
            "model= is for sparse rounds. In an all-reduce run only the peers have the model: leave it out."
        )
    return spec.model_copy(update={"task": spec.task.as_sparse(), "own_model": True})


def _with_schedule_length(spec: RunSpec, old: RunSpec | None) -> RunSpec:
    """Fill in the schedule's `total_steps`. It is fixed at creation, so that a new `max_steps` changes no task."""
    optimizer = spec.task.optimizer
    if optimizer.schedule == "constant" or optimizer.total_steps is not None:
        return spec
    total_steps = old.task.optimizer.total_steps if old else None
    if total_steps is None and spec.epochs is not None:  # the coordinator works it out at each step
        return spec
    if (total_steps := total_steps or spec.max_steps) is None:
        raise ConfigError(f"A {optimizer.schedule} schedule needs task.optimizer.total_steps, --max_steps or --epochs.")
    task = spec.task.model_copy(update={"optimizer": optimizer.model_copy(update={"total_steps": total_steps})})
    return spec.model_copy(update={"task": task})


def _check(spec: RunSpec) -> None:
    if spec.time_limit is None and spec.pre_terminate_time:
        raise ConfigError("--pre_terminate_time is a part of the time limit. Give --time_limit too.")
    if spec.time_limit is not None and spec.pre_terminate_time >= spec.time_limit:
        raise ConfigError(
            f"--pre_terminate_time ({format_duration(spec.pre_terminate_time)}) leaves nothing of --time_limit "
            f"({format_duration(spec.time_limit)}). Shorten it; a bare number is minutes."
        )
    if spec.stall_timeout is not None and spec.stall_timeout < 2 * spec.report_period:
        raise ConfigError(
            f"--stall_timeout ({spec.stall_timeout:g}s) would pass between two healthy reports. "
            f"Make it at least twice --report_period ({spec.report_period:g}s)."
        )
    if len(encode(spec.task)) > _MAX_TASK_SIZE:
        raise ConfigError("The task is larger than the limit of 30 kB. Put the model's config on the hub, and name it.")


def _check_features(spec: RunSpec, options: CoordinatorOptions) -> None:
    task = spec.task
    wanted = {
        "task.model.lora": task.model.lora,
        'task.data.source = "organiser"': task.data.source == "organiser",
        "task.evaluation": task.evaluation,
        "--init_from": options.init_from,
        "--epochs": spec.epochs,
    }
    for name in (name for name, value in wanted.items() if value):
        if spec.own_model:
            raise ConfigError(f"{name} is for the task's model, and this run trains your own. Leave one of them out.")
        if not task.coordinator_steps:
            raise ConfigError(
                f'{name} needs sparse rounds. Put sync = {{ method = "sparse" }} in the config\'s [task].'
            )
    if task.evaluation and task.data.source == "files":
        raise ConfigError('task.evaluation needs data that the coordinator has. Use source = "organiser".')
    if spec.epochs and (task.data.source == "files" or (spec.start and not spec.corpus)):
        raise ConfigError('--epochs needs data that the coordinator deals. Use --max_steps, or source = "organiser".')
    if task.evaluation is None and (spec.target_eval_loss is not None or spec.patience):
        raise ConfigError("--target_eval_loss and --patience need task.evaluation, such as { every = 10 }.")
    if options.repo and not task.coordinator_steps and not spec.checkpoint_every:
        raise ConfigError("--repo publishes kept checkpoints, so an all-reduce run needs --checkpoint_every too.")
