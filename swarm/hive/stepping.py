"""A global step that leaves out bad gradients, can be given up, and notices when it is out of step with the others."""

import contextlib
import time
from typing import Any

import torch
from loguru import logger

from swarmpulse.swarm.hive.offloading import OffloadingOptimizer
from swarmpulse.swarm.hive.tracker import FAR_AHEAD

_CATCH_UP_TRIES = 3
_MISSES_BEFORE_WARNING = 3


class _Abandoned(Exception):
    """Leaves a global step before it touches the weights."""


class _Behind(Exception):
    """The same, because our group turned out to be at the later step in `args[0]`."""


class SteppingOptimizer(OffloadingOptimizer):
    skipped_in_a_row = 0
    group_size = 1
    """How many peers' gradients went into the last global step."""
    failed_rounds = 0
    failing = False
    """Whether the last round failed although there was somebody to average with."""
    scheduled_grads: Any
    _missed_in_a_row = 0

    @property
    def _giving_up(self) -> bool:
        raise NotImplementedError

    def _step(self, batch_size: int, **kwargs: Any) -> None:
        self._replaced = None
        if self._model_versions() != self._versions:
            self.take_model_weights()
        if "grad_scaler" not in kwargs and not self._gradients_are_finite():
            self.skipped_in_a_row += 1
            if self.skipped_in_a_row == 1:
                logger.warning("Skipped a batch whose gradient is not finite: it would ruin every peer's weights.")
            return
        self.skipped_in_a_row = 0
        try:
            with contextlib.suppress(_Abandoned):
                super().step(batch_size=batch_size, **kwargs)
        except _Behind as behind:
            self._catch_up_beyond(behind.args[0])
        self.completed_step, self._versions = self.local_epoch, self._model_versions()

    def _gradients_are_finite(self) -> bool:
        gradients = [each.grad for each in self.state_averager.main_parameters if each.grad is not None]
        return bool(torch.nn.utils.get_total_norm(gradients).isfinite())

    def _should_load_state_from_peers(self) -> bool:
        behind: bool = super()._should_load_state_from_peers()
        self._missed_in_a_row += behind
        if behind and self._missed_in_a_row == _MISSES_BEFORE_WARNING:
            logger.warning(
                "This peer is too slow to contribute: the swarm takes a step before it has downloaded the weights and "
                "finished one batch, so its work is dropped. Try a smaller batch size, or a faster device or link."
            )
        return behind

    def _maybe_schedule_gradient_averaging(self) -> None:
        """Alone, hivemind starts and cancels a round at each step, faster than its averager can wind them down."""
        if self.tracker.global_progress.num_peers > 1:
            super()._maybe_schedule_gradient_averaging()

    def _maybe_schedule_state_averaging(self) -> None:
        if self.tracker.global_progress.num_peers > 1:
            super()._maybe_schedule_state_averaging()

    def _update_global_epoch(self, grad_scaler: Any) -> None:
        progress = self.tracker.global_progress
        peers = progress.num_peers
        try:
            super()._update_global_epoch(grad_scaler)
        finally:
            progress.num_peers = peers

    def _average_gradients_and_load_into_optimizer(self, control: Any) -> None:
        self.group_size, self._missed_in_a_row, self.failing = 0, 0, False
        super()._average_gradients_and_load_into_optimizer(control)
        if self.group_size == 0:
            self._compare_steps(list(control.result().values()))

    def _compare_steps(self, group: list[object]) -> None:
        """Matchmaking ignores steps. A peer that downloads weights during a round can join the next one a step late,
        and hivemind lets it stay there: one update short, and with no time to contribute."""
        self.group_size = len(group)
        told = [each for each in group if isinstance(each, list) and list(map(type, each)) == [int, bool]]
        latest = max((step for step, serves in told if serves), default=None)  # nobody can download from a client
        if latest is None or self.delay_grad_averaging:
            return
        if latest > self.local_epoch:
            raise _Behind(latest)
        if self.local_epoch > latest + FAR_AHEAD:
            raise _Abandoned  # the tracker is about to keep us apart
        # A client that took a step or two alone falls back in line; the round for the weights then blends them.
        self.state_averager.local_epoch = self.tracker.global_progress.epoch = latest
        if not all(latest <= step <= latest + FAR_AHEAD for step, _ in told):
            self._skip_weights_round()

    def _begin_averaging_gradients(self, grad_scaler: Any) -> bool:
        if self.scheduled_grads is not None and (self.scheduled_grads.triggered or self.scheduled_grads.done()):
            self.scheduled_grads = None  # on finding a used round, hivemind would not look for a new one
        began: bool = super()._begin_averaging_gradients(grad_scaler)
        if not began:
            self.group_size, self._missed_in_a_row, self.failing = 1, 0, False
        return began

    def _skip_weights_round(self) -> None:
        """For when others will not come to it. Peers who are half a step apart would otherwise each wait in the round
        that the other has just left, for ever."""
        self.tracker.global_progress.num_peers = 1

    def _load_local_gradients_into_optimizer(self) -> None:
        if self._giving_up:
            raise _Abandoned
        if self.tracker.global_progress.num_peers > 1 and not self.tracker.alone:
            self.failed_rounds, self.failing = self.failed_rounds + 1, True
            logger.warning("Averaging failed at step {}, so it used our own gradients only.", self.local_epoch + 1)
        self.group_size = 1
        self._skip_weights_round()
        super()._load_local_gradients_into_optimizer()

    def _own_step(self) -> list[object]:
        """What we tell a group: our step, and whether our weights can be downloaded."""
        return [int(self.local_epoch), not self.client_mode]

    def _catch_up_beyond(self, step: int) -> None:
        for _ in range(_CATCH_UP_TRIES):
            time.sleep(self.tracker.min_refresh_period)  # the others are still applying that step
            self.load_state_from_peers()
            if self.local_epoch > step or self._giving_up:
                return
