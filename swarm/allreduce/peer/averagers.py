"""Makes an averager's waits interruptible. hivemind's own last for minutes, or for ever, whatever happens meanwhile."""

import concurrent.futures
import contextlib
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from hivemind import DecentralizedAverager
from hivemind.averaging import averager as averager_module
from hivemind.averaging.control import AveragingStage, StepControl
from hivemind.optim.grad_averager import GradientAverager
from hivemind.optim.state_averager import TrainingStateAverager

from swarmpulse.swarm.dht.fork_safety import kill_family
from swarmpulse.swarm.dht.process import forget_dead_lock

State = tuple[dict[str, Any], list[torch.Tensor]]
"""A peer's state as hivemind sends it: (the step and optimizer metadata, the weights and optimizer tensors)."""


class _Interruptible(DecentralizedAverager):
    rounds: list[StepControl]
    own_step: Callable[[], object]
    download: Callable[[], State | None]

    def step(self, *args: Any, **kwargs: Any) -> Any:
        kwargs.setdefault("gather", self.own_step())
        control = super().step(*args, **kwargs)
        if isinstance(control, StepControl):
            self.rounds = [*(each for each in self.rounds if not each.done()), control]
        return control

    @property
    def is_transferring(self) -> bool:
        return any(not each.done() and each.stage == AveragingStage.RUNNING_ALLREDUCE for each in self.rounds)

    def cancel_rounds(self, *, running_too: bool) -> None:
        for control in self.rounds:
            if not control.done() and (running_too or control.stage != AveragingStage.RUNNING_ALLREDUCE):
                with contextlib.suppress(concurrent.futures.InvalidStateError):  # it has just ended by itself
                    control.cancel()

    def end(self, *, gracefully: bool) -> None:
        if gracefully and self.is_alive():
            self.shutdown()
        else:
            self._inner_pipe.send(("_SHUTDOWN", None))  # ends the averager's helper thread in this process
        kill_family(self.pid)
        self.join()
        if self.exitcode:
            forget_dead_lock()

    def load_state_from_peers(self, wait: bool = True, timeout: float | None = None) -> State | None:
        """Use our download. hivemind's shows no progress, has a fixed time limit, and keeps running after it."""
        return self.download()


class _StateAverager(TrainingStateAverager, _Interruptible):
    pass


class _GradientAverager(GradientAverager, _Interruptible):
    def step(self, *args: Any, **kwargs: Any) -> Any:
        """Keep the accumulators. hivemind empties them as a round begins, and uses those zeros if it fails."""
        return super().step(*args, **kwargs | {"reset_accumulators": False})

    def load_accumulators_into_averager_(self) -> None:
        """Average correctly over unequal batches: hivemind weighs them by size but divides by their number."""
        if self._anchor_batch_size and not self.reuse_grad_buffers:
            self.local_times_accumulated = self.local_samples_accumulated / self._anchor_batch_size
        super().load_accumulators_into_averager_()

    def load_state_from_peers(self, wait: bool = True, timeout: float | None = None) -> None:
        """Do nothing. hivemind would download another peer's stale gradients, as large as the model, and drop them."""


def float32_gradient_averager(parameters: Sequence[torch.Tensor], **options: Any) -> GradientAverager:
    """An averager that sums in float32. hivemind's uses the model's dtype, which its float32 weights then refuse."""
    averaged = [torch.zeros(each.shape, dtype=torch.float32, device="cpu").share_memory_() for each in parameters]
    averager = GradientAverager(parameters, averaged_grads=averaged, **options)
    if averager._local_accumulators is not None:
        averager._local_accumulators = tuple(each.float() for each in averager._local_accumulators)
    return averager


def keep_signals_out_of_averagers() -> None:
    """Starting an averager would make us ignore SIGINT, or raise off the main thread. Its child ignores it anyway."""
    averager_module.signal = SimpleNamespace(SIGINT=None, SIG_IGN=None, signal=lambda *_: None)


def make_interruptible(
    averager: DecentralizedAverager, own_step: Callable[[], object], download: Callable[[], State | None]
) -> _Interruptible:
    """Swap a running averager's class for ours. It must come after the fork: handlers are named after the class."""
    averager.rounds = []
    averager.own_step = own_step
    averager.download = download
    if isinstance(averager, TrainingStateAverager):
        averager.__class__ = _StateAverager
    else:  # a `grad_averager_factory` may have made a subclass
        averager.__class__ = type(type(averager).__name__, (_GradientAverager, type(averager)), {})
    assert isinstance(averager, _Interruptible)
    return averager
