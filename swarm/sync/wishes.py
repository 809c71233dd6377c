"""The learning rate and the weight decay that a peer's own script has set, beside those of the run."""

import math
from collections.abc import Container, Mapping
from contextlib import suppress

from loguru import logger

from swarmpulse.schemas.spec import RunSpec
from swarmpulse.schemas.task import OptimizerWish


class Wishes:
    """A script's optimizer settings. They override defaults, and the organiser's override them, with one log line."""

    def __init__(self) -> None:
        self.values: dict[str, float] = {}
        self._defaults: set[str] = set()
        self._told: set[str] = set()

    def add(self, values: Mapping[str, float], defaults: Container[str] = ()) -> None:
        """Record settings; the first valid value of each stays. `defaults` names those that a framework filled in."""
        for name, value in values.items():
            with suppress(ValueError):  # such as a rate of zero, which a scheduler may start from
                OptimizerWish.model_validate({name: float(value)})
                if name not in self.values and name in defaults:
                    self._defaults.add(name)
                self.values.setdefault(name, float(value))

    def open_in(self, spec: RunSpec | None) -> dict[str, float]:
        """The script's settings for which the run has no value yet."""
        undecided = self.values if spec is None else [name for name, each in spec.left_open.items() if each is None]
        return {name: value for name, value in self.values.items() if name in undecided}

    def message(self, values: Mapping[str, float]) -> OptimizerWish | None:
        defaults = sorted(self._defaults & values.keys())
        return OptimizerWish.model_validate({**values, "defaults": defaults}) if values else None

    def compare(self, name: str, of_run: float, remedy: str) -> None:
        own = self.values[name]
        if name not in self._told and not math.isclose(own, of_run):
            self._told.add(name)
            level = "INFO" if name in self._defaults else "WARNING"
            logger.log(level, "This script's {} is {:g}, but the run trains with {:g}. {}", name, own, of_run, remedy)
