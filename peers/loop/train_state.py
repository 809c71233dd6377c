"""A training loop's own progress."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any, SupportsFloat, SupportsInt

from swarmpulse.schemas.report import perplexity_of
from swarmpulse.schemas.stored import SavedTrainState
from swarmpulse.swarm.metrics.meter import Meter
from swarmpulse.swarm.runtime.errors import ConfigError


class TrainState(Meter):
    """Steps, time and tokens. Call `start_step` and `end_step` around each step, or read a peer's `train_state`."""

    def __init__(self, max_steps: int | None = None, *, clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__()
        self.max_steps = max_steps
        self.elapsed_time = 0.0
        """Seconds spent inside steps."""
        self.n_seen_tokens = 0
        self.wps = 0.0
        """Tokens per second in the last step."""
        self.eval_loss: float | None = None
        self._clock = clock
        self._began: float | None = None
        self._timed_steps = 0

    def start_step(self) -> None:
        self._began = self._clock()

    def end_step(self, n_batch_tokens: SupportsInt = 0) -> None:
        self.add(self.step + 1, None, 0, int(n_batch_tokens), self._clock())

    def end_evaluation(self, loss: SupportsFloat) -> None:
        self.eval_loss = float(loss)

    @property
    def avg_wps(self) -> float:
        return self.n_seen_tokens / self.elapsed_time if self.elapsed_time else 0.0

    @property
    def eta(self) -> float | None:
        """Seconds until `max_steps` at the mean pace so far. None until a step has been timed."""
        if self.max_steps is None or not self._timed_steps:
            return None
        return max(0, self.max_steps - self.step) * self.elapsed_time / self._timed_steps

    @property
    def eval_perplexity(self) -> float | None:
        return None if self.eval_loss is None else perplexity_of(self.eval_loss) or math.inf

    def state_dict(self) -> dict[str, Any]:
        return SavedTrainState(
            step=self.step,
            elapsed_time=self.elapsed_time,
            n_seen_tokens=self.n_seen_tokens,
            timed_steps=self._timed_steps,
            eval_loss=self.eval_loss if self.eval_loss is not None and math.isfinite(self.eval_loss) else None,
        ).model_dump()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore progress, but not the totals reported to the swarm: the coordinator has already counted those."""
        try:
            saved = SavedTrainState.model_validate(dict(state_dict))
        except ValueError:
            raise ConfigError("This is not a TrainState's state_dict(), or a newer swarmpulse wrote it.") from None
        self.step = saved.step
        self.elapsed_time = saved.elapsed_time
        self.n_seen_tokens = saved.n_seen_tokens
        self._timed_steps = saved.timed_steps
        self.eval_loss = saved.eval_loss
        self._began = None

    def add(self, step: int, loss: float | None, samples: int, tokens: int | None, now: float) -> None:
        """Record a finished step. Without a `start_step`, it is timed from the end of the one before."""
        if self._began is not None:
            duration = max(0.0, now - self._began)
            self.elapsed_time += duration
            self.wps = (tokens or 0) / duration if duration else 0.0
            self._timed_steps += max(0, step - self.step)
        self._began = now
        self.n_seen_tokens += tokens or 0
        super().add(step, loss, samples, tokens, now)

    def forget_pace(self) -> None:
        super().forget_pace()
        self.start_step()
