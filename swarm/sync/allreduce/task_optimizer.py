"""The task's AdamW and its schedule, for a peer that brings no optimizer of its own."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from swarmpulse.schemas.spec import RunSpec
from swarmpulse.schemas.task import OptimizerChoice
from swarmpulse.swarm.core.schedule import learning_rate_factor
from swarmpulse.swarm.sync.param_groups import decays_by_default
from swarmpulse.swarm.sync.wishes import Wishes

_KEYS = {"learning_rate": "lr", "weight_decay": "weight_decay"}


class TaskOptimizer:
    """Its two factories go to hivemind. The `groups` that the user has handed over keep their own settings."""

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
        """It follows the spec, whose schedule an extension stretches."""
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: learning_rate_factor(self._choice, step))

    def follow_wishes(self, optimizer: torch.optim.Optimizer, scheduler: Any) -> None:
        """A value that has come with the swarm's weights is another script's, and stays."""
        still_open = self.wishes.open_in(self._spec())
        for name, wish in self.wishes.values.items():
            for number, (group, own) in enumerate(zip(optimizer.param_groups, self._own_keys, strict=True)):
                if _KEYS[name] in own:
                    continue
                is_rate = name == "learning_rate"
                present = group.get("initial_lr", group["lr"]) if is_rate else group["weight_decay"]
                if name not in still_open or present not in (wish, getattr(self._choice, name)):
                    self.wishes.compare(name, present, f"The organiser sets that as task.optimizer.{name}.")
                elif is_rate:
                    group["lr"] *= wish / present
                    group["initial_lr"] = wish
                    if hasattr(scheduler, "base_lrs"):
                        scheduler.base_lrs[number] = wish
                else:
                    group["weight_decay"] = wish

    @property
    def _choice(self) -> OptimizerChoice:
        spec = self._spec()
        return spec.optimizer if spec else OptimizerChoice()

    @torch.no_grad()
    def _before_step(self, optimizer: torch.optim.Optimizer) -> None:
        """This runs on the averaged gradient, so every peer clips alike.

        Norms, biases and layers that are still frozen get their decay back beforehand. A group of their own would
        change the order of the parameters, by which checkpoints and other peers name them.
        """
        if self._clips:
            parameters = [each for group in optimizer.param_groups for each in group["params"]]
            torch.nn.utils.clip_grad_norm_(parameters, self._choice.max_grad_norm)
        for group, own in zip(optimizer.param_groups, self._own_keys, strict=True):
            kept = 1 - group["lr"] * group["weight_decay"]
            for each in group["params"] if 0 < kept < 1 else ():
                decays = "weight_decay" in own or decays_by_default(each)
                if each.grad is not None and not (decays and each.grad.any()):
                    each /= kept
