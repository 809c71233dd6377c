"""What a peer's script has set for an optimizer that, in a sparse run, the coordinator steps."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from loguru import logger

from swarmpulse.schemas.chain import ModelInfo
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.schemas.task import OptimizerWish
from swarmpulse.swarm.rounds.chain.group_settings import own_settings, wishes_in
from swarmpulse.swarm.rounds.chain.tensors import ModelParts
from swarmpulse.swarm.sync.wishes import Wishes

_TIME_FOR_SPEC = 20.0
_REMEDIES = {
    "learning_rate": "The organiser can change that with `swarmpulse tune`.",
    "weight_decay": "The organiser sets that in task.optimizer.",
}


class ScriptSettings:
    """The settings that a script passed to `peer.optimizer`. Of its optimizer, only an Adam's rate and decay count."""

    def __init__(self, groups: Sequence[Any], options: Mapping[str, Any]) -> None:
        self.wishes = Wishes()
        self._of_groups = own_settings(groups)
        self._stepped_at: float | None = None
        ignored = [name for name, value in options.items() if value is not None and name != "batch_size_per_step"]
        if "optimizer" in ignored:
            with suppress(Exception):  # the script's factory may reject this dummy parameter
                own = options["optimizer"]([torch.zeros(1, 1, requires_grad=True)])
                if isinstance(own, torch.optim.Adam | torch.optim.AdamW):
                    self.wishes.add({"learning_rate": own.defaults["lr"], "weight_decay": own.defaults["weight_decay"]})
        if ignored:
            kept = " but for an Adam's rate and weight decay" * bool(self.wishes.values)
            logger.warning(
                "In a sparse run the coordinator steps task.optimizer, so these do nothing{}: {}.", kept, ignored
            )

    def check_groups(self, parts: ModelParts, info: ModelInfo, spec: RunSpec) -> None:
        """Record what the script's parameter groups ask for. Raises `OtherModel` if they conflict with the run's."""
        self.wishes.add(wishes_in(self._of_groups, parts.trained, info.parameters, spec.optimizer))

    def review(self, spec: RunSpec, step: int) -> OptimizerWish | None:
        """The settings still worth proposing. The first step fixes them, and the spec shows that a little later."""
        still_open = self.wishes.open_in(spec)
        if step and self._stepped_at is None:
            self._stepped_at = time.monotonic()
        if self._stepped_at is not None and time.monotonic() - self._stepped_at > _TIME_FOR_SPEC:
            still_open = {}
        for name in self.wishes.values.keys() - still_open.keys():
            self.wishes.compare(name, getattr(spec.optimizer, name), _REMEDIES[name])
        return self.wishes.message(still_open)
