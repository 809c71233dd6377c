"""Guards that need no swarm. Each is a callback for Trainer and for Lightning, and a `with` block for a plain loop."""

import os
from collections.abc import Mapping, Sequence
from types import TracebackType
from typing import Any, Self

import torch

from swarmpulse.peers.frameworks.lightning_hooks import LightningHooks
from swarmpulse.peers.frameworks.trainer_hooks import TrainerHooks
from swarmpulse.peers.loop.controller import LoopController
from swarmpulse.peers.loop.limits import LimitOptions
from swarmpulse.peers.loop.throttle import CHECK_PERIOD, Throttle, ThrottleOptions
from swarmpulse.swarm.runtime.errors import ConfigError
from swarmpulse.swarm.runtime.options import Duration


class _GuardCallback(TrainerHooks, LightningHooks):
    """The base of the guards. After stopping a framework, it exits with `exit_code`, unless `exit` is false."""

    def __init__(self, exit: bool, checkpoint_path: str | os.PathLike[str] | None = None) -> None:
        self._exit = exit
        self._checkpoint_path = checkpoint_path
        self._current: LoopController | None = None

    def _new_controller(self) -> LoopController:
        raise NotImplementedError

    def _active(self) -> LoopController:
        self._controller = self._current = self._current or self._new_controller()
        return self._controller

    @property
    def should_save(self) -> bool:
        return self._current is None or self._current.should_save

    @property
    def exit_code(self) -> int:
        return self._current.exit_code if self._current else 0

    @property
    def reason(self) -> str | None:
        return self._current.reason if self._current else None

    def __enter__(self) -> Self:
        if self._current is not None:  # may still be open, since Trainer has no hook for an exception
            self._current.close(in_step=False)
        self._current = None
        self._active()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._active().close_after(error)

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        if len(args) == 3:  # both frameworks have this hook: Lightning passes two arguments, and ends in `teardown`
            super().on_train_end(*args, **kwargs)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        super().on_exception(trainer, pl_module, exception)
        if self._current is not None:
            self.__exit__(type(exception), exception, None)

    def _began(self, device: torch.device, precision: str) -> None:
        super()._began(device, precision)
        self.__enter__()

    def _ended(self) -> None:
        self._active().close()
        if self._exit and self.exit_code:
            raise SystemExit(self.exit_code)


class TimeoutTerminateCallback(_GuardCallback):
    """Saves and stops in time, with exit code 124. It also answers SIGTERM, SIGUSR1 and Ctrl-C with a checkpoint.

    Times are minutes or strings like "3h30m", and count from the start of the process. `SLURM_JOB_END_TIME` applies if
    it is earlier. `pre_terminate_time` is kept for saving; its default is a tenth of the limit, and at most 10 minutes.
    """

    def __init__(
        self,
        total_time_limit: Duration | None = 240,
        pre_terminate_time: Duration | None = None,
        *,
        checkpoint_path: str | os.PathLike[str] | None = None,
        exit: bool = True,
    ) -> None:
        super().__init__(exit, checkpoint_path)
        given = {"time_limit": total_time_limit, "pre_terminate_time": pre_terminate_time}
        self._limits = LimitOptions.parse(given, lambda name: name.replace("time_limit", "total_time_limit"))

    def should_stop(self) -> bool:
        """For a plain loop: ask once per step, on every rank."""
        return self._active().should_stop()

    def _new_controller(self) -> LoopController:
        controller = LoopController(self._limits.own_limit(), stop_on_nan=False)
        controller.stop_on_signals()
        return controller


class TerminateOnNaNCallback(_GuardCallback):
    """Stops on a loss that is NaN or infinite, with exit code 4, and keeps ruined weights out of the checkpoints."""

    def __init__(self, *, exit: bool = True) -> None:
        super().__init__(exit)

    def should_stop(self, output: Any = None, *, scaler: Any = None) -> bool:
        """For a plain loop: pass each step's loss, a mapping that holds it as "loss", or nothing, on every rank."""
        controller = self._active()
        loss = output.get("loss") if isinstance(output, Mapping) else output
        loss = loss.detach().float().mean() if isinstance(loss, torch.Tensor) else loss
        controller.report(step=controller.tally.state.step + 1, loss=loss, scaler=scaler)
        return controller.should_stop()

    def _new_controller(self) -> LoopController:
        return LoopController()


class TemperatureSlowdownCallback(_GuardCallback):
    """Pauses while a GPU is above `threshold` °C, until it has cooled to `resume_threshold`, by default 10 less.

    It checks every `sleep_time` seconds. `devices` are CUDA indices; the default is those that this process uses.
    """

    def __init__(
        self,
        threshold: float = 80,
        sleep_time: float = CHECK_PERIOD,
        devices: Sequence[int] | None = None,
        *,
        resume_threshold: float | None = None,
    ) -> None:
        super().__init__(exit=False)
        if not sleep_time > 0:
            raise ConfigError(f"sleep_time is {sleep_time}. Give the seconds between two readings, such as 5.")
        given = {"max_gpu_temp": threshold, "resume_gpu_temp": resume_threshold, "train_on_battery": True}
        self._options = ThrottleOptions.parse(
            given, lambda name: name.replace("max_", "").replace("gpu_temp", "threshold")
        )
        self._devices = [devices] if isinstance(devices, int) else devices
        self._period = sleep_time

    def wait(self) -> None:
        """For a plain loop: call it once per step, on every rank."""
        self._active().should_stop()

    def _new_controller(self) -> LoopController:
        return LoopController(throttle=Throttle(self._options, self._devices, self._period), stop_on_nan=False)
