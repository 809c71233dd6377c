"""A coordinator's settings, from its flags and its config file."""

import os
import re
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, PlainValidator, field_validator, model_validator

from swarmpulse.peers.sinks.options import SinkOptions
from swarmpulse.peers.training.data.files import Splits, find_splits
from swarmpulse.peers.training.models.local_model import refuse_a_folder
from swarmpulse.schemas.base import MAX_COUNT, Number
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.schemas.task import HubName, Task, is_hub_name
from swarmpulse.schemas.text import printable
from swarmpulse.swarm.metrics.alerts import Rule
from swarmpulse.swarm.network.options import NodeOptions
from swarmpulse.swarm.runtime.errors import ConfigError
from swarmpulse.swarm.runtime.files import read_text
from swarmpulse.swarm.runtime.listening import Endpoint
from swarmpulse.swarm.runtime.options import Minutes, Seconds, UserPath


def _scientific(value: object) -> object:
    """Lets 1e9 through as a count."""
    if isinstance(value, bool):
        raise ValueError(f"{value} is not a number")
    try:
        return float(value) if isinstance(value, str) and "e" in value.lower() else value
    except ValueError:
        return value


def _folder_of(config: Any) -> Path:
    """The config file's folder, against which its relative paths are resolved."""
    return Path(os.path.expanduser(config or "config")).parent


def _paths(given: object, key: str, base: Path) -> list[Path]:
    paths = [given] if isinstance(given, str | os.PathLike) else given
    if not isinstance(paths, list | tuple) or not all(isinstance(each, str | os.PathLike) for each in paths):
        raise ValueError(f'task.data.{key} takes a list of paths, such as ["chats/*.jsonl"]')
    return [base / os.path.expanduser(each) for each in paths]


Target = Annotated[int, Field(ge=1, le=MAX_COUNT), BeforeValidator(_scientific)]
StepNumber = Annotated[int, Field(ge=0, le=MAX_COUNT), BeforeValidator(_scientific)]
Epochs = Annotated[float, Field(gt=0, le=1e6), BeforeValidator(_scientific)]
Period = Annotated[Seconds, Field(ge=0.05, le=300)]

MAX_ALERTS = 32


class CoordinatorOptions(SinkOptions, NodeOptions):
    """The flags of `swarmpulse coordinator`, which are also the keys of its config file."""

    config: UserPath | None = Field(None, description="a TOML file with these settings and the [task]")
    max_steps: Target | None = Field(None, description="stop at this global step")
    epochs: Epochs | None = Field(None, description="stop after this many passes over the run's data")
    max_samples: Target | None = Field(None, description="stop at this many samples, over all peers")
    max_tokens: Target | None = Field(None, description="stop at this many tokens, over all peers")
    target_loss: Number | None = Field(None, description="stop when the smoothed loss is this low")
    target_eval_loss: Number | None = Field(None, description="stop when the held-out loss is this low")
    patience: Target | None = Field(None, description="stop after N evaluations in a row that are not the best")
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
        None, description="keep a copy of the model every N steps, beside the usual ones"
    )
    max_speed_ratio: Annotated[float, Field(ge=2, le=1e18)] | None = Field(
        None, description="do not believe a peer that is this many times faster than the median one (default: 200)"
    )
    invite_only: bool | None = Field(None, description="admit only peers with an invitation; fixed for the whole run")
    public: bool | None = Field(
        None, description="give the weights and the data to anybody who finds the port; fixed for the whole run"
    )
    standby: bool = Field(False, description="stand by for the run at --initial_peers, to carry on if its owner fails")
    dashboard: Endpoint | None = Field(None, description="where to serve it, or off (default: 127.0.0.1:8765)")
    keep_serving: bool = Field(False, description="stay up after the run has ended")
    init_from: UserPath | None = Field(None, description="start a new run from the weights of this checkpoint")
    eval_device: str = Field("cpu", description="where to evaluate and to check, such as cuda (default: cpu)")
    check_share: Annotated[float, Field(ge=0, le=1)] = Field(
        0.2, description="the share of one core's time for recomputing updates, or 0 for none (default: 0.2)"
    )
    repo: HubName | None = Field(None, description="publish each kept checkpoint to this OWNER/NAME on the hub")
    alert: list[Annotated[Rule, PlainValidator(Rule.parse)]] = Field(
        [], max_length=MAX_ALERTS, description='tell the timeline and the webhook, like "active_peers < 3 for 10m"'
    )
    task: Task | None = None
    data_files: list[UserPath] = Field([])
    validation_files: list[UserPath] = Field([])
    """This and `data_files` come from `task.data.validation` and `task.data.files` in the config."""
    model: Any = None
    params: list[Any] | None = None

    @model_validator(mode="before")
    @classmethod
    def _keep_paths_out_of_the_task(cls, given: dict[str, Any]) -> dict[str, Any]:
        base = _folder_of(given.get("config"))
        match given:
            case {"task": {"model": {"name": str(name)}}} if not is_hub_name(name):
                refuse_a_folder(name, base)
        match given:
            case {"task": {"data": {"files": files, **data}} as task}:
                if data.get("source") != "organiser":
                    raise ValueError('task.data.files needs source = "organiser". Volunteers name theirs with --data')
                given = given | {"task": {**task, "data": data}, "data_files": _paths(files, "files", base)}
        match given:
            case {"task": {"data": {"validation": files, **data}} as task}:
                task = {"evaluation": {}, **task, "data": data}
                given = given | {"task": task, "validation_files": _paths(files, "validation", base)}
        return given

    @property
    def config_folder(self) -> Path:
        return _folder_of(self.config)

    @field_validator("alert", mode="before")
    @classmethod
    def _takes_one_rule_too(cls, rules: object) -> object:
        return [rules] if isinstance(rules, str) else rules

    @field_validator("model")
    @classmethod
    def _is_a_module(cls, model: object) -> object:
        if not hasattr(model, "named_parameters"):
            raise ValueError("this takes a torch.nn.Module. To name a model on the hub, use task.model")
        return model

    @field_validator("params")
    @classmethod
    def _reads_its_generators(cls, params: list[Any]) -> list[Any]:
        from swarmpulse.swarm.sync.param_groups import as_groups  # imports PyTorch

        if any(isinstance(group, dict) and "params" not in group for group in params):
            raise ValueError('each group needs its "params"')
        return as_groups(params)

    @model_validator(mode="after")
    def _has_the_model_of_its_params(self) -> Self:
        if self.params is not None and self.model is None:
            raise ValueError("params= names parameters of your own model, so it needs model= too")
        return self

    def splits(self) -> Splits:
        """The organiser's data files, by split. Raises `ConfigError` if they are not there."""
        return find_splits(self.data_files, self.validation_files)

    def chosen_for_optimizer(self) -> set[str]:
        """The names of the optimizer settings that the organiser has set, in the task or in a parameter group."""
        has_rates = any(isinstance(group, dict) and "lr" in group for group in self.params or ())
        in_task = self.task.optimizer.model_fields_set if self.task else set()
        return in_task | ({"learning_rate"} if has_rates else set())

    def spec_settings(self) -> dict[str, Any]:
        names = sorted(RunSpec.model_fields.keys() & type(self).model_fields.keys() - {"run_id"})
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def given_settings(self) -> dict[str, Any]:
        """The settings to store at this start, so that the next start can tell which have changed."""
        settings = {name: value for name, value in self.spec_settings().items() if name != "task"}
        return settings | (self.task.tunables if self.task else {})


def load_options(given: Mapping[str, Any], name_of: Callable[[str], str] = str) -> CoordinatorOptions:
    """Parse `given`, merged over the config file that it names, if any."""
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
    for key in ("state_dir", "identity_path", "tensorboard_dir", "init_from"):
        if isinstance(from_file.get(key), str):
            from_file[key] = path.parent / os.path.expanduser(from_file[key])
    return CoordinatorOptions.parse(
        from_file | given, lambda key: name_of(key) if key.split(".")[0] in given else f"{path}: {key}"
    )
