"""Makes an averager's waits interruptible. hivemind's own last for minutes, or for ever, whatever happens meanwhile."""

import concurrent.futures
import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any

from hivemind import DecentralizedAverager
from hivemind.averaging.control import AveragingStage, StepControl
from hivemind.optim.grad_averager import GradientAverager
from hivemind.optim.state_averager import TrainingStateAverager
from loguru import logger

from swarmpulse.swarm.hive.children import kill_family
from swarmpulse.swarm.hive.process import forget_dead_lock


class _Interruptible(DecentralizedAverager):
    abandoned: threading.Event
    rounds: list[StepControl]
    own_step: Callable[[], object]

    def step(self, *args: Any, **kwargs: Any) -> Any:
        kwargs.setdefault("gather", self.own_step())
        control = super().step(*args, **kwargs)
        if isinstance(control, StepControl):
            self.rounds = [*(each for each in self.rounds if not each.done()), control]
        return control

    def cancel_rounds(self, *, running_too: bool) -> None:
        for control in self.rounds:
            if not control.done() and (running_too or control.stage != AveragingStage.RUNNING_ALLREDUCE):
                with contextlib.suppress(concurrent.futures.InvalidStateError):  # it has just ended by itself
                    control.cancel()

    def end(self, *, gracefully: bool) -> None:
        if gracefully and self.is_alive():
            self.shutdown()
        else:
            self._inner_pipe.send(("_SHUTDOWN", None))  # for its thread in this process
        kill_family(self.pid)
        self.join()
        if self.exitcode:
            forget_dead_lock()

    def load_state_from_peers(self, wait: bool = True, timeout: float | None = None) -> Any:
        download = super().load_state_from_peers(wait=False, timeout=timeout)
        give_up = time.monotonic() + (timeout or float("inf"))
        while not self.abandoned.is_set() and time.monotonic() < give_up:
            with contextlib.suppress(TimeoutError):
                state = download.result(timeout=0.1)
                if state is None or all(tensor.isfinite().all() for tensor in state[1]):
                    return state
                logger.warning("Another peer's weights are not finite, so we keep our own.")
                break
        return None


class _StateAverager(TrainingStateAverager, _Interruptible):
    pass


class _GradientAverager(GradientAverager, _Interruptible):
    def load_accumulators_into_averager_(self) -> None:
        """hivemind weighs batches by size but divides by their number, which is wrong when the sizes differ."""
        if self._anchor_batch_size and not self.reuse_grad_buffers:
            self.local_times_accumulated = self.local_samples_accumulated / self._anchor_batch_size
        super().load_accumulators_into_averager_()

    def load_state_from_peers(self, wait: bool = True, timeout: float | None = None) -> None:
        """hivemind would download another peer's stale gradients, as large as the model, and drop them."""


def make_interruptible(averager: DecentralizedAverager, own_step: Callable[[], object]) -> _Interruptible:
    """The class changes after the fork, because the names of an averager's handlers come from its class."""
    averager.abandoned, averager.rounds, averager.own_step = threading.Event(), [], own_step
    if isinstance(averager, TrainingStateAverager):
        averager.__class__ = _StateAverager
    elif type(averager) is GradientAverager:
        averager.__class__ = _GradientAverager
    else:
        averager.__class__ = type(type(averager).__name__, (type(averager), _Interruptible), {})
    assert isinstance(averager, _Interruptible)
    return averager
