"""How long each epoch takes."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

from loguru import logger
from transformers import TrainerCallback

from swarmpulse.peers.frameworks.lightning_base import AnyLightningCallback
from swarmpulse.peers.frameworks.trainer_hooks import calling_trainer


class TimeCallback(TrainerCallback, AnyLightningCallback):
    """Logs `train_time`, `val_time` and `test_time`, in seconds, and keeps the latest of each in `times`.

    Each has its own timer, so `train_time` includes any validation that runs inside the epoch.
    """

    def __init__(self, *, clock: Callable[[], float] = time.monotonic) -> None:
        self.times: dict[str, float] = {}
        self._clock = clock
        self._began: dict[str, float] = {}

    @contextlib.contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        """For a plain loop: `with timer.timing("train"):` around an epoch, and likewise "val" and "test"."""
        self._start(phase)
        yield
        logger.info("{}_time: {:.2f} s", phase, self._stop(phase))

    def _start(self, phase: str) -> None:
        self._began[phase] = self._clock()

    def _stop(self, phase: str) -> float:
        now = self._clock()
        self.times[f"{phase}_time"] = seconds = now - self._began.pop(phase, now)
        return seconds

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        """Does nothing, but must accept the different arguments that the two frameworks pass to this hook."""

    # Lightning

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._start("train")  # a fit that resumes in mid-epoch skips `on_train_epoch_start`

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._start("train")

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._log_to_module(pl_module, "train")

    def on_validation_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._start("val")

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.sanity_checking:
            self._log_to_module(pl_module, "val")

    def on_test_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._start("test")

    def on_test_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._log_to_module(pl_module, "test")

    def _log_to_module(self, module: Any, phase: str) -> None:
        module.log(f"{phase}_time", self._stop(phase), sync_dist=True, reduce_fx="max")

    # transformers, which times an evaluation itself and has no hook for its start

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._start("train")

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._log_to_trainer(control, "train_time", self._stop("train"))

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._log_runtime(control, "val_time", kwargs["metrics"])

    def on_predict(self, args: Any, state: Any, control: Any, metrics: Any, **kwargs: Any) -> None:
        self._log_runtime(control, "test_time", metrics)

    def _log_runtime(self, control: Any, name: str, metrics: dict[str, Any]) -> None:
        self.times[name] = sum(value for key, value in metrics.items() if key.endswith("_runtime"))
        self._log_to_trainer(control, name, self.times[name])

    def _log_to_trainer(self, control: Any, name: str, seconds: float) -> None:
        due = control.should_log  # `log` clears this flag, and the user's own log line would be lost
        calling_trainer().log({name: seconds})
        control.should_log = due
