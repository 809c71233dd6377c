"""A coordinator's settings, from its flags and its config file, and the run spec that follows from them."""

import os
import re
import secrets
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, StringConstraints

from swarmpulse.peers.dashboard.listening import Endpoint
from swarmpulse.peers.sinks.options import SinkOptions
from swarmpulse.schemas.base import MAX_COUNT, Number
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.schemas.task import Task
from swarmpulse.schemas.text import printable
from swarmpulse.swarm.core.durations import format_duration
from swarmpulse.swarm.core.time_limit import default_pre_terminate_time
from swarmpulse.swarm.errors import ConfigError
from swarmpulse.swarm.files import read_text
from swarmpulse.swarm.options import Minutes, NodeOptions, Options, Seconds, UserPath
from swarmpulse.swarm.records import encode

_MAX_TASK_SIZE = 30_000  # the rest of a spec's record is for its lists


def _scientific(value: object) -> object:
    """Lets 1e9 through as a count."""
    if isinstance(value, bool):
        raise ValueError(f"{value} is not a number")
    try:
        return float(value) if isinstance(value, str) and "e" in value.lower() else value
    except ValueError:
        return value


Target = Annotated[int, Field(ge=1, le=MAX_COUNT), BeforeValidator(_scientific)]
Period = Annotated[Seconds, Field(ge=0.05, le=300)]


class CoordinatorOptions(SinkOptions, NodeOptions):
    config: UserPath | None = Field(None, description="a TOML file with these settings and the [task]")
    max_steps: Target | None = Field(None, description="stop at this global step")
    max_samples: Target | None = Field(None, description="stop at this many samples, over all peers")
    max_tokens: Target | None = Field(None, description="stop at this many tokens, over all peers")
    target_loss: Number | None = Field(None, description="stop when the smoothed loss is this low")
    time_limit: Annotated[Minutes, Field(gt=0)] | None = Field(
        None, description="end the run this long after its first start, like 4h (a bare number is minutes)"
    )
    pre_terminate_time: Minutes | None = Field(
        None, description="the part of the time limit kept for saving (default: a tenth, at most 10m)"
    )
    stall_timeout: Annotated[Seconds, Field(gt=0)] | None = Field(
        None, description="stop when no peer has made progress for this long"
    )
    report_period: Period | None = Field(None, description="how often peers report (default: 10s)")
    refresh_period: Period | None = Field(None, description="how often reports are read (default: 5s)")
    ack_timeout: Seconds = Field(30.0, description="how long to wait for peers to acknowledge (default: 30s)")
    checkpoint_every: Target | None = Field(
        None, description="download the model from the swarm every N steps, and at the end"
    )
    max_speed_ratio: Annotated[float, Field(ge=2, le=1e18)] | None = Field(
        None, description="do not believe a peer that is this many times faster than the median one (default: 200)"
    )
    invite_only: bool | None = Field(None, description="admit only peers with an invitation; fixed for the whole run")
    standby: bool = Field(False, description="stand by for the run at --initial_peers, to carry on if its owner fails")
    dashboard: Endpoint | None = Field(None, description="where to serve it, or off (default: 127.0.0.1:8765)")
    keep_serving: bool = Field(False, description="stay up after the run has ended")
    task: Task | None = None

    def spec_settings(self) -> dict[str, Any]:
        names = sorted(RunSpec.model_fields.keys() & type(self).model_fields.keys() - {"run_id"})
        return {name: value for name in names if (value := getattr(self, name)) is not None}


class ExtendOptions(Options):
    more_time: Annotated[Minutes, Field(gt=0)] | None = Field(
        None, description="add this to the time that is left, like 2h"
    )
    time_limit: Minutes | None = Field(None, description="the new time limit, counted from the run's first start")
    max_steps: Target | None = Field(None, description="the new last step")
    max_samples: Target | None = Field(None, description="the new number of samples")
    max_tokens: Target | None = Field(None, description="the new number of tokens")
    target_loss: Number | None = Field(None, description="the new, lower loss")


class InviteOptions(Options):
    name: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=64)] = Field(
        description="whom it is for; others see this name"
    )
    expires: Annotated[Seconds, Field(gt=0)] | None = Field(
        None, description="how long it admits, like 7d (default: the whole run)"
    )


class StepOption(Options):
    at_step: Target | None = Field(None, description="let the run go on until this step")


def load_options(given: Mapping[str, Any], name_of: Callable[[str], str] = str) -> CoordinatorOptions:
    """What is given directly overrides the config file."""
    given = {key: value for key, value in given.items() if value is not None}
    if "config" not in given:
        return CoordinatorOptions.parse(given, name_of)
    path = Path(os.path.expanduser(given["config"]))
    text = read_text(path, 2**20)
    try:
        from_file = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        place = re.search(r"at line (\d+)", str(error))
        line = f" The line reads {text.split(chr(10))[int(place[1]) - 1]!a:.120}." if place else ""
        raise ConfigError(
            printable(f"{path} is not valid TOML: {error}.{line} Text and durations need quotes.")
        ) from None
    for key in ("state_dir", "identity_path", "tensorboard_dir"):
        if isinstance(from_file.get(key), str):
            from_file[key] = path.parent / os.path.expanduser(from_file[key])
    return CoordinatorOptions.parse(
        from_file | given, lambda key: name_of(key) if key.split(".")[0] in given else f"{path}: {key}"
    )


def next_spec(
    options: CoordinatorOptions, run_id: str, old: RunSpec | None, given_before: Mapping[str, Any], now: float
) -> RunSpec:
    """A new run's spec, or the stored one with whatever was given anew. It lacks only its contact and revision.

    What was `given_before` is not new: a service that restarts with its old flags must not undo an extension.
    """
    given = {key: value for key, value in options.spec_settings().items() if given_before.get(key) != value}
    if old is not None and given.get("invite_only", old.invite_only) != old.invite_only:
        raise ConfigError("--invite_only is fixed when a run is created. Start a new run with another --run_id.")
    if options.time_limit and not (old and old.time_limit):
        given.setdefault("pre_terminate_time", default_pre_terminate_time(options.time_limit))
    spec = old or RunSpec(run_id=run_id, instance=secrets.token_hex(8), revision=1, started_at=now)
    if old is None and options.stall_timeout:  # a short timeout needs frequent reports to be judged by
        given.setdefault("report_period", max(0.05, min(spec.report_period, options.stall_timeout / 4)))
        given.setdefault("refresh_period", min(spec.refresh_period, given["report_period"]))
    spec = _with_schedule_length(spec.model_copy(update=given), old)
    _check(spec)
    return spec


def _with_schedule_length(spec: RunSpec, old: RunSpec | None) -> RunSpec:
    """It is fixed when the run is created: peers that hold different schedules would drift apart."""
    optimizer = spec.task.optimizer
    if optimizer.schedule == "constant" or optimizer.total_steps is not None:
        return spec
    total_steps = (old.task.optimizer.total_steps if old else None) or spec.max_steps
    if total_steps is None:
        raise ConfigError(f"A {optimizer.schedule} schedule needs task.optimizer.total_steps or --max_steps.")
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
