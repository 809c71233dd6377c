"""What a training loop steps in a sparse run."""

from collections.abc import Callable
from typing import Any

import torch

from swarmpulse.schemas.task import OptimizerChoice
from swarmpulse.swarm.control.schedule import learning_rate_factor
from swarmpulse.swarm.sync.param_groups import ScheduledGroups


class SparseOptimizer(torch.optim.Optimizer):
    """`step` hands the gradients to the swarm, and brings in its steps. The coordinator has the optimizer's state."""

    def __init__(
        self,
        params: list[Any],
        choice: Callable[[], OptimizerChoice],
        on_step: Callable[[Callable[[], Any] | None, int | None], Any],
    ) -> None:
        self.local_epoch = 0
        """The global step of the model's weights."""
        self._choice = choice
        self._on_step = on_step
        self._scheduled = ScheduledGroups("only the run's task.optimizer sets it")
        self._groups = torch.optim.Optimizer(params, {"lr": choice().learning_rate}).param_groups
        super().__init__([torch.zeros(0)], {"lr": choice().learning_rate})

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        choice = self._choice()
        rate = choice.learning_rate * learning_rate_factor(choice, self.local_epoch)
        return list(self._scheduled.copies_of(each | {"lr": rate} for each in self._groups))

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        """PyTorch and the frameworks assign them, and that changes nothing."""

    def step(self, closure: Callable[[], Any] | None = None, batch_size: int | None = None) -> Any:
        return self._on_step(closure, batch_size)

    def state_dict(self) -> dict[str, Any]:
        return {"state": {"local_epoch": self.local_epoch}, "param_groups": []}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """There is nothing to load: a peer tells its step from its weights."""

    def shutdown(self) -> None:
        """For loops that were written for hivemind's optimizer. Closing the peer does all that is needed."""
