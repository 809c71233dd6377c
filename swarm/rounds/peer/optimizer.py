"""The stand-in optimizer that a peer's training loop steps in a sparse run."""

from collections.abc import Callable
from typing import Any

import torch

from swarmpulse.schemas.task import OptimizerChoice
from swarmpulse.swarm.control.schedule import learning_rate_factor
from swarmpulse.swarm.sync.param_groups import ScheduledGroups


class SparseOptimizer(torch.optim.Optimizer):
    """An optimizer whose `step` hands over the gradients and applies published steps. The coordinator has the state."""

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
        """Ignore the assignment, which PyTorch and the frameworks make."""

    def step(self, closure: Callable[[], Any] | None = None, batch_size: int | None = None) -> Any:
        return self._on_step(closure, batch_size)

    def state_dict(self) -> dict[str, Any]:
        return {"state": {"local_epoch": self.local_epoch}, "param_groups": []}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Do nothing: a peer finds its step from the hash of its weights."""

    def shutdown(self) -> None:
        """Do nothing. Loops written for hivemind's optimizer call this, but closing the peer is enough."""
