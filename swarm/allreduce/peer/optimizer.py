"""Our one subclass of hivemind's optimizer. Each override says what hivemind would do without it."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import hivemind
from loguru import logger

from swarmpulse.swarm.allreduce.peer.averagers import State, keep_signals_out_of_averagers, make_interruptible
from swarmpulse.swarm.allreduce.peer.offloaded_weights import OffloadedWeights
from swarmpulse.swarm.allreduce.peer.tracker import Tracker
from swarmpulse.swarm.allreduce.reconciliation import Member, reconcile
from swarmpulse.swarm.sync.param_groups import ScheduledGroups

_CATCH_UP_TRIES = 3
_MISSES_BEFORE_WARNING = 3


class Callbacks(NamedTuple):
    """What the optimizer asks of its owner."""

    step: Callable[..., Any]
    """Gets the arguments of the user's `step`, and calls `take_step` if the batch should count."""
    download: Callable[[], State | None]
    giving_up: Callable[[], bool]
    on_jump: Callable[[], None]
    is_outsider: Callable[[str], bool]


class _Abandoned(Exception):
    """Aborts a global step before it touches the weights."""


class _Behind(Exception):
    """Aborts a global step because our group turned out to be at a later one, which is in `args[0]`."""


class SwarmOptimizer(hivemind.Optimizer):
    """A `hivemind.Optimizer` whose waits can be ended, and that notices when it is out of step with the others."""

    scheduled_grads: Any

    def __init__(self, callbacks: Callbacks, **settings: Any) -> None:
        self.defaults: dict[str, Any] = {}  # Lightning reads it
        self.group_size = 1
        """How many peers' gradients went into the last global step."""
        self.failed_rounds = 0
        self.failing = False
        """Whether the last round failed although there was somebody to average with."""
        self.is_shut_down = False
        self._samples_stepped = 0
        self._callbacks = callbacks
        self._missed_in_a_row = 0
        self._groups = ScheduledGroups("only peer.optimizer(scheduler=...) sets it")
        keep_signals_out_of_averagers()
        super().__init__(**settings)
        averagers = filter(None, [self.state_averager, self.grad_averager])
        self.averagers = [make_interruptible(each, self._own_step, callbacks.download) for each in averagers]
        self.weights = OffloadedWeights(self.state_averager)
        self.opt._opt_called = True  # or the scheduler warns when it catches up with a downloaded step

    def step(self, closure: Callable[[], Any] | None = None, batch_size: int | None = None, **kwargs: Any) -> Any:
        return self._callbacks.step(closure, batch_size, **kwargs)

    @property
    def samples_held(self) -> int:
        return int(self.grad_averager.local_samples_accumulated) if self.grad_averager is not None else 0

    def take_step(self, batch_size: int, **kwargs: Any) -> int:
        """Call hivemind's own `step`. Returns how many of our samples have gone into the weights."""
        stepped = self._stepping(partial(super().step, batch_size=batch_size, **kwargs))
        return batch_size if self.grad_averager is None else stepped  # with local updates, each batch goes in at once

    def take_short_step(self) -> int:
        """Take a global step with the samples so far. hivemind would wait for ever for the target batch size."""
        return self._stepping(partial(self._update_global_epoch, None))

    def _stepping(self, step: Callable[[], object]) -> int:
        self._samples_stepped = 0
        try:
            step()
        except (_Abandoned, _Behind) as exit_early:
            self.grad_averager.reset_accumulated_grads_()
            if isinstance(exit_early, _Behind):
                self._catch_up_beyond(exit_early.args[0])
        self.weights.note_own_change()
        return self._samples_stepped

    def rejoin(self) -> None:
        """Rejoin after a rest. Accumulated gradients still count, unless the next step finds that we missed one."""
        self._missed_in_a_row = 0
        self._should_check_synchronization_on_update = True
        self.tracker.rejoin(self.local_epoch, self.samples_held)

    @property
    def param_groups(self) -> tuple[dict[str, Any], ...]:
        return self._groups.copies_of(super().param_groups)

    @property
    def state(self) -> dict[Any, Any]:
        """A copy of the state: Lightning would move the real tensors to the GPU, away from the weights they update."""
        return {key: dict(each) if isinstance(each, dict) else each for key, each in super().state.items()}

    def load_state_from_peers(self, **kwargs: Any) -> None:
        super().load_state_from_peers(**kwargs)
        self.weights.note_own_change()
        self._callbacks.on_jump()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a checkpoint. hivemind would keep its own copy of the weights, and restore that at the next step."""
        state = dict(state_dict["state"])
        step = state.pop("local_epoch", self.local_epoch)
        if self.weights.are_first_download:
            if step <= self.local_epoch:
                return  # the swarm has got at least as far
            self.weights.undo_first_download()
        self.state_averager.local_epoch = step
        self.state_averager._update_scheduler()  # first, so that the saved learning rate is the one that stays
        self.opt.load_state_dict({**state_dict, "state": state})
        self.weights.take_from_model()
        self.tracker.report_local_progress(self.local_epoch, samples_accumulated=0)
        self.tracker.global_progress.next_fetch_time = 0.0
        if not self.client_mode:
            self.state_averager.state_sharing_priority = self.local_epoch
        self._callbacks.on_jump()

    def shutdown(self, *, gracefully: bool = True) -> None:
        """Stop without waiting for rounds in progress, as hivemind would. `gracefully` needs a live DHT."""
        if self.is_shut_down:
            return
        self.is_shut_down = True
        for averager in self.averagers:
            averager.cancel_rounds(running_too=True)
        self.state_averager.allow_state_sharing = False
        self.tracker.shutdown(goodbye=gracefully)
        for averager in self.averagers:
            averager.end(gracefully=gracefully)
        self.state_averager.step_executor.shutdown(wait=False)

    def __del__(self) -> None:
        """Do nothing. Lightning's wrapper inherits this, and hivemind's would shut us down when one is dropped."""

    def _make_progress_tracker(self, target_batch_size: int, **options: Any) -> Tracker:
        options |= {"client_mode": self.client_mode, "status_loglevel": self.status_loglevel}
        return Tracker(self._callbacks.is_outsider, self.dht, self.run_id, target_batch_size, start=True, **options)

    def _should_load_state_from_peers(self) -> bool:
        """Also warn a peer that is always behind, which hivemind does not."""
        behind: bool = super()._should_load_state_from_peers()
        self._missed_in_a_row += behind
        if behind and self._missed_in_a_row == _MISSES_BEFORE_WARNING:
            logger.warning(
                "This peer is too slow to contribute: the swarm takes a step before it has downloaded the weights and "
                "finished one batch, so its work is dropped. Try a smaller batch size, or a faster device or link."
            )
        return behind

    def _maybe_schedule_gradient_averaging(self) -> None:
        """Not when alone: hivemind would start and cancel a round at each step, faster than it can wind them down."""
        if self.tracker.global_progress.num_peers > 1:
            super()._maybe_schedule_gradient_averaging()

    def _maybe_schedule_state_averaging(self) -> None:
        if self.tracker.global_progress.num_peers > 1:
            super()._maybe_schedule_state_averaging()

    def _update_global_epoch(self, grad_scaler: Any) -> None:
        """Take the global step, count its samples, and restore the peer count that `_skip_weights_round` changes."""
        progress = self.tracker.global_progress
        peers = progress.num_peers
        samples = self.samples_held
        try:
            super()._update_global_epoch(grad_scaler)
            self._samples_stepped += samples
        finally:
            progress.num_peers = peers

    def _begin_averaging_gradients(self, grad_scaler: Any) -> bool:
        if self.scheduled_grads is not None and (self.scheduled_grads.triggered or self.scheduled_grads.done()):
            self.scheduled_grads = None  # on finding a used round, hivemind would not look for a new one
        began: bool = super()._begin_averaging_gradients(grad_scaler)
        if not began:
            self._begin_round(group_size=1)
        return began

    def _average_gradients_and_load_into_optimizer(self, control: Any) -> None:
        self._begin_round(group_size=0)
        super()._average_gradients_and_load_into_optimizer(control)
        if self.group_size == 0:  # it did not fall back on our own gradients
            self._compare_steps(list(control.result().values()))

    def _load_local_gradients_into_optimizer(self) -> None:
        """hivemind's fallback after a failed round. It is silent there, so count the failure and warn."""
        if self._callbacks.giving_up():
            raise _Abandoned
        if self.tracker.global_progress.num_peers > 1 and not self.tracker.alone:
            self.failed_rounds += 1
            self.failing = True
            logger.warning("Averaging failed at step {}, so it used our own gradients only.", self.local_epoch + 1)
        self.group_size = 1
        self._skip_weights_round()
        super()._load_local_gradients_into_optimizer()

    def _begin_round(self, group_size: int) -> None:
        self.group_size = group_size
        self.failing = False
        self._missed_in_a_row = 0

    def _own_step(self) -> list[object]:
        return list(Member(int(self.local_epoch), serves=not self.client_mode))

    def _compare_steps(self, group: list[object]) -> None:
        """Reconcile our step with the group's. A peer that downloads during a round can join the next a step late, and
        hivemind lets it stay there: one update short, and with no time to contribute."""
        self.group_size = len(group)
        if self.delay_grad_averaging:
            return
        members = [Member(*each) for each in group if isinstance(each, list) and list(map(type, each)) == [int, bool]]
        verdict = reconcile(self.local_epoch, members)
        if verdict.action == "catch_up":
            raise _Behind(verdict.step)
        if verdict.action == "abandon":
            raise _Abandoned  # the tracker is about to keep us apart
        if any(member.serves for member in members):
            self.state_averager.local_epoch = self.tracker.global_progress.epoch = verdict.step
        if not verdict.in_step:
            self._skip_weights_round()

    def _skip_weights_round(self) -> None:
        """Skip weight averaging, which others will not join, by telling hivemind that we are alone. Peers half a step
        apart would otherwise each wait in the round that the other has just left, for ever."""
        self.tracker.global_progress.num_peers = 1

    def _catch_up_beyond(self, step: int) -> None:
        for _ in range(_CATCH_UP_TRIES):
            time.sleep(self.tracker.min_refresh_period)  # the others are still applying that step
            self.load_state_from_peers()
            if self.local_epoch > step or self._callbacks.giving_up():
                return
