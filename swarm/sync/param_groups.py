"""The `param_groups` that frameworks see, on an optimizer whose learning rate follows the swarm's step."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from loguru import logger


class _Group(dict[str, Any]):
    def __init__(self, values: dict[str, Any], on_new_rate: Callable[[], None]) -> None:
        super().__init__(values)
        self._on_new_rate = on_new_rate

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "lr" and value != self["lr"]:
            self._on_new_rate()
        super().__setitem__(key, value)


class ScheduledGroups:
    """Copies `param_groups`, so that a framework's scheduler changes nothing, and logs once where to set the rate."""

    def __init__(self, advice: str) -> None:
        self._advice = advice
        self._told = False

    def copies_of(self, groups: Iterable[dict[str, Any]]) -> tuple[dict[str, Any], ...]:
        """Copies of `groups`, each with an `initial_lr`, which the scheduler that Trainer always builds needs."""
        return tuple(_Group({"initial_lr": each.get("lr"), **each}, self._tell) for each in groups)

    def _tell(self) -> None:
        if not self._told:
            self._told = True
            logger.info("The learning rate follows the swarm's step, so {}.", self._advice)


def as_groups(params: Iterable[Any]) -> list[Any]:
    """An optimizer's `params` argument, with its generators turned into lists."""
    return [
        {**each, "params": [each["params"]] if torch.is_tensor(each["params"]) else list(each["params"])}
        if isinstance(each, dict)
        else each
        for each in params
    ]
