"""Optimizer parameter groups in a sparse run. The coordinator steps the optimizer, so its groups apply."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from swarmpulse.schemas.chain import TensorInfo
from swarmpulse.schemas.task import OptimizerChoice
from swarmpulse.swarm.rounds.chain.tensors import Named
from swarmpulse.swarm.runtime.errors import ConfigError
from swarmpulse.swarm.sync.shapes import OtherModel

OwnSettings = Mapping[torch.Tensor, Mapping[str, float]]
"""The `lr` and `weight_decay` that each tensor's parameter group sets, if any."""

_SETTINGS = ("lr", "weight_decay")


def own_settings(groups: Iterable[Any]) -> OwnSettings:
    """Each tensor's settings from its group. Raises `ConfigError` for any that the coordinator cannot apply."""
    found: dict[torch.Tensor, Mapping[str, float]] = {}
    for group in (each for each in groups if isinstance(each, dict)):
        if unknown := sorted(group.keys() - {"params", "name", *_SETTINGS}):
            raise ConfigError(f"In a sparse run a parameter group may set lr and weight_decay. Remove {unknown}.")
        settings = {name: group[name] for name in _SETTINGS if name in group}
        if not all(isinstance(value, int | float) and 0 <= value <= 10 for value in settings.values()):
            raise ConfigError(f"A parameter group has {settings}. Each must be a number from 0 to 10.")
        found |= dict.fromkeys(group["params"], settings)
    return found


def describe_trained(parameter: Named, settings: OwnSettings, task_rate: float) -> TensorInfo:
    own = settings.get(parameter.tensor, {})
    factor = own.get("lr", task_rate) / task_rate
    described = {"learning_rate": own.get("lr"), "rate_factor": factor, "weight_decay": own.get("weight_decay")}
    return parameter.describe().model_copy(update=described)


def wishes_in(
    settings: OwnSettings, ours: Sequence[Named], theirs: Sequence[TensorInfo], run: OptimizerChoice
) -> dict[str, float]:
    """The run-wide rate and decay that a peer's groups ask for. Raises `OtherModel` if a tensor's own conflicts."""
    rates = [settings.get(each.tensor, {}).get("lr") for each in ours]
    decays = [settings.get(each.tensor, {}).get("weight_decay") for each in ours]
    rate = _shared(rates)
    if rate is None:  # the rates differ, so each must match the run's initial one, whatever was tuned since
        rest = [own for own, each in zip(rates, theirs, strict=True) if each.learning_rate is None]
        rate = _shared(rest)
        _require("lr", ours, rates, [each.learning_rate for each in theirs], rate or run.learning_rate)
    decay = _shared(decays)
    if decay is None:
        decay = _shared([own for own, each in zip(decays, theirs, strict=True) if each.own_decay is None])
        _require(
            "weight_decay",
            ours,
            decays,
            [each.own_decay for each in theirs],
            run.weight_decay if decay is None else decay,
        )
    return {name: value for name, value in (("learning_rate", rate), ("weight_decay", decay)) if value is not None}


def _shared(values: Sequence[float | None]) -> float | None:
    first = values[0] if values else None
    return (
        first if first is not None and all(each is not None and math.isclose(each, first) for each in values) else None
    )


def _require(
    setting: str, ours: Sequence[Named], wanted: Sequence[float | None], given: Sequence[float | None], usual: float
) -> None:
    for parameter, own, special in zip(ours, wanted, given, strict=True):
        of_run = usual if special is None else special
        if own is not None and not math.isclose(own, of_run):
            raise OtherModel(
                f"Your group gives {parameter.names[0]} the {setting} {own:g}, and the run gives it {of_run:g}. In a "
                "sparse run the coordinator steps the optimizer: start the run with the same groups, as "
                "coordinate(model=model, params=groups), or leave them out here."
            )
