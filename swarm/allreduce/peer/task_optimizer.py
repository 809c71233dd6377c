"""The task's AdamW and its schedule, for a peer that brings no optimizer of its own."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from swarmpulse.schemas.spec import RunSpec
from swarmpulse.schemas.task import OptimizerChoice
from swarmpulse.swarm.control.schedule import learning_rate_factor
from swarmpulse.swarm.sync.wishes import Wishes

_KEYS = {"learning_rate": "lr", "weight_decay": "weight_decay"}


class TaskOptimizer:
    """Gives hivemind its `adamw` and `schedule` factories. The user's parameter `groups` keep their own settings."""

    def __init__(self, spec: Callable[[], RunSpec | None], groups: Sequence[Any], *, clips: bool) -> None:
        self._spec = spec
        self._clips = clips
        self._own_keys = [set(each) for each in groups if isinstance(each, dict)] or [set()]
        self.wishes = Wishes()

    def adamw(self, groups: Any) -> torch.optim.Optimizer:
        choice = self._choice
        optimizer = torch.optim.AdamW(groups, lr=choice.learning_rate, weight_decay=choice.weight_decay)
        optimizer.register_step_pre_hook(lambda *_: self._before_step(optimizer))
        return optimizer

    def schedule(self, optimizer: torch.optim.Optimizer) -> torch.optim.lr_scheduler.LambdaLR:
        """A scheduler that reads the current spec at each step, since extending the run stretches the schedule."""
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: learning_rate_factor(self._choice, step))

    @property
    def has_schedule(self) -> bool:
        return self._choice.schedule != "constant" or self._choice.warmup_steps > 0

    def follow_wishes(self, optimizer: torch.optim.Optimizer, scheduler: Any) -> None:
        """Apply the script's rate and decay. Call it after downloads too: another script's downloaded values stay."""
        still_open = self.wishes.open_in(self._spec())
        for number, (group, own) in enumerate(zip(optimizer.param_groups, self._own_keys, strict=True)):
            values = {"learning_rate": base_rate(group), "weight_decay": group["weight_decay"]}
            for name, wish in self.wishes.values.items():
                if _KEYS[name] in own:
                    continue
                if name in still_open and values[name] in (wish, getattr(self._choice, name)):
                    values[name] = wish
                self.wishes.compare(name, values[name], f"The organiser sets that as task.optimizer.{name}.")
            group["weight_decay"] = values["weight_decay"]
            if scheduler is None:
                group["lr"] = values["learning_rate"]
            elif (bases := getattr(scheduler, "base_lrs", None)) and bases[number] != values["learning_rate"]:
                if bases[number]:
                    group["lr"] = scheduler.get_last_lr()[number] * values["learning_rate"] / bases[number]
                group["initial_lr"] = bases[number] = values["learning_rate"]

    @property
    def _choice(self) -> OptimizerChoice:
        spec = self._spec()
        return spec.optimizer if spec else OptimizerChoice()

    @torch.no_grad()
    def _before_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Clip the averaged gradient, so that every peer clips alike, and exempt some parameters from weight decay.

        Norms, biases and still frozen layers are scaled up by what AdamW is about to decay. A group of their own would
        change the order of the parameters, by which checkpoints and other peers identify them.
        """
        if self._clips:
            parameters = [each for group in optimizer.param_groups for each in group["params"]]
            torch.nn.utils.clip_grad_norm_(parameters, self._choice.max_grad_norm)
        for group, own in zip(optimizer.param_groups, self._own_keys, strict=True):
            kept = 1 - group["lr"] * group["weight_decay"]
            for each in group["params"] if 0 < kept < 1 else ():
                decays = "weight_decay" in own or each.dim() > 1
                if each.grad is not None and not (decays and each.grad.any()):
                    each /= kept


def base_rate(group: Mapping[str, Any]) -> float:
    """The rate of a parameter group, before any schedule."""
    return float(group.get("initial_lr", group["lr"]))
