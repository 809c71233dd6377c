"""What `optimizer.step` does around a sync method's own work."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from loguru import logger

from swarmpulse.swarm.runtime.activities import Activities
from swarmpulse.swarm.sync.trained_set import TrainedSet
from swarmpulse.swarm.sync.work_account import WorkAccount

_EMPTY_STEPS = 5
ParamGroup = dict[str, Any]  # as PyTorch has it


def parameters_in(groups: Sequence[torch.Tensor | ParamGroup]) -> list[torch.Tensor]:
    """The tensors of an optimizer's `params` argument, in order."""
    return [tensor for each in groups for tensor in (each["params"] if isinstance(each, dict) else [each])]


class StepDriver:
    """Runs the closure, finds the batch size, keeps out bad gradients, and times computing against waiting.

    `clock` stands still while the loop rests.
    """

    def __init__(
        self,
        trained: TrainedSet,
        batch_size_per_step: int | None,
        ranks: int,
        clock: Callable[[], float],
        activities: Activities,
    ) -> None:
        self.seen_batch_size: int | None = None
        """The samples that a framework's callback counted for this step. Used if the user gives no batch size."""
        self.after_step: Callable[[], object] = lambda: None
        self.account = WorkAccount()
        self.skipped_in_a_row = 0
        self.time_waited = 0.0
        self._time_computed = 0.0
        self._steps_without_gradient: int | None = 0  # None once there has been one
        self._trained = trained
        self._activities = activities
        self._batch_size_per_step = batch_size_per_step
        self._ranks = ranks
        self._clock = clock
        self._returned_at: float | None = None

    @property
    def busy_share(self) -> float | None:
        """The share of the time since the first step, rests aside, that was spent computing, outside `step`."""
        return self._time_computed / (self._time_computed + self.time_waited) if self._time_computed else None

    def step(
        self,
        work: Callable[[int], object],
        closure: Callable[[], Any] | None,
        batch_size: int | None,
        *,
        check_gradients: bool = True,
    ) -> Any:
        """Take one step. `work` gets the number of samples, over all ranks, whose mean gradient the parameters hold."""
        self._trained.require_unchanged()
        with torch.enable_grad():
            loss = closure() if closure is not None else None
        batch_size = batch_size or self._batch_size_per_step or self.seen_batch_size
        if batch_size is None:
            raise ValueError("The swarm must know your batch size. Pass batch_size_per_step= to peer.optimizer().")
        usable = not check_gradients or self._gradients_are_finite()  # this also waits for a GPU to finish the batch
        self.skipped_in_a_row = 0 if usable else self.skipped_in_a_row + 1
        if self.skipped_in_a_row == 1:
            logger.warning("Skipped a batch whose gradient is not finite: it would ruin every peer's weights.")

        began = self._clock()
        if self._returned_at is not None:
            self._time_computed += max(0.0, began - self._returned_at)
        samples = int(batch_size) * self._ranks
        self.account.compute(samples)
        if usable:
            with self._activities.during("waiting"):
                work(samples)
        else:
            self.account.drop(samples, "non_finite")
        self._returned_at = self._clock()
        self.time_waited += max(0.0, self._returned_at - began)  # another loop's rests also stop the clock
        self.after_step()
        return loss

    def _gradients_are_finite(self) -> bool:
        gradients = [each.grad for each in self._trained.parameters if each.grad is not None]
        norm = float(torch.nn.utils.get_total_norm(gradients))
        if self._steps_without_gradient is not None:
            self._steps_without_gradient = None if norm else self._steps_without_gradient + 1
        if self._steps_without_gradient == _EMPTY_STEPS:
            logger.warning(
                "No gradient has reached the model that peer.optimizer() was given, so this peer trains nothing. "
                "Train that very object: no copy of it, and none that a trainer builds from a name or model_init."
            )
        return math.isfinite(norm)
