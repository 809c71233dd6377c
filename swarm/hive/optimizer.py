"""hivemind.Optimizer with its traps removed."""

import contextlib
import signal
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import hivemind
import torch
from hivemind.compression import Float16Compression, NoCompression, Uniform8BitQuantization
from hivemind.optim.grad_averager import GradientAverager
from loguru import logger

from swarmpulse.schemas.task import Task
from swarmpulse.swarm.hive.children import tied_to_this_process
from swarmpulse.swarm.hive.node import Node
from swarmpulse.swarm.hive.rounds import make_interruptible
from swarmpulse.swarm.hive.tracker import Tracker

_COMPRESSIONS = {"none": NoCompression, "float16": Float16Compression, "uniform8bit": Uniform8BitQuantization}
_CATCH_UP_TRIES = 3
_MISSES_BEFORE_WARNING = 3


class _Abandoned(Exception):
    """Leaves a global step before it touches the weights."""


class _Behind(Exception):
    """The same, because our group turned out to be at the later step in `args[0]`."""


class _Group(dict[str, Any]):
    def __init__(self, values: dict[str, Any], on_new_rate: Callable[[], None]) -> None:
        super().__init__(values)
        self._on_new_rate = on_new_rate

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "lr" and value != self["lr"]:
            self._on_new_rate()
        super().__setitem__(key, value)


def _settings(task: Task, overrides: dict[str, Any]) -> dict[str, Any]:
    """The shorter waits follow from `matchmaking_time`. At its default they are hivemind's own."""
    settings = {
        "target_batch_size": task.target_batch_size,
        "grad_compression": _COMPRESSIONS[task.compression](),
        "offload_optimizer": True,
        "delay_state_averaging": False,  # so that the weights are final when `step` returns
        **task.timing.model_dump(),
        **overrides,
    }
    matchmaking, timeout = settings["matchmaking_time"], settings["averaging_timeout"]
    settings.setdefault("next_chunk_timeout", max(matchmaking, min(15, timeout / 2)))
    settings["averager_opts"] = {"request_timeout": min(3, matchmaking / 2), **settings.get("averager_opts", {})}
    if not settings.get("use_local_updates"):  # hivemind gives `averager_opts` to the state averager only
        request_timeout = settings["averager_opts"]["request_timeout"]
        settings.setdefault("grad_averager_factory", partial(GradientAverager, request_timeout=request_timeout))
    settings["tracker_opts"] = {
        "min_refresh_period": min(0.5, matchmaking / 10),
        "default_refresh_period": min(3, matchmaking / 2),
        "max_refresh_period": min(10, matchmaking * 2 / 3),
        "metadata_expiration": max(10, min(60, 2 * timeout)),
        **settings.get("tracker_opts", {}),
    }
    return settings


class SwarmOptimizer(hivemind.Optimizer):
    def __init__(
        self, node: Node, run_id: str, task: Task, on_download: Callable[[], None], *, ranks: int, **options: Any
    ) -> None:
        self.defaults: dict[str, Any] = {}  # Lightning reads it
        self.after_step: Callable[[], object] = lambda: None
        self.seen_batch_size: int | None = None
        """What a framework's callback has counted for this step. It serves when the user gives no batch size."""
        self._ranks, self._warned_of_rate = ranks, False
        options["tracker_opts"] = {"private_key": node.stock_signer.key, **options.get("tracker_opts", {})}
        self.completed_step = 0
        """`local_epoch` as of the last `step` that returned. `local_epoch` itself rises in the middle of one."""
        self.skipped_in_a_row = 0
        self.downloading = False
        self.group_size = 1
        """How many peers' gradients went into the last global step."""
        self._versions: list[int] = []
        self.time_waited = 0.0
        self._replaced: tuple[list[torch.Tensor], list[int]] | None = None
        self._on_download, self._is_shut_down = on_download, False
        self._ending = self._resting = False
        self._missed_in_a_row = 0
        # hivemind forbids dots in a prefix, and drops `client_mode` unless it is given here as well.
        self._settings = {
            "run_id": run_id.replace(".", "_"),
            "client_mode": node.client_mode,
            **_settings(task, options),
        }
        self._node = node
        self._start()

    def _start(self) -> None:
        on_sigint = signal.getsignal(signal.SIGINT)
        try:
            with tied_to_this_process(self._node.socket_folder):
                super().__init__(dht=self._node.dht, **self._settings)
        finally:
            signal.signal(signal.SIGINT, on_sigint)  # starting an averager makes this process ignore SIGINT
        self._averagers = [
            make_interruptible(each, self._own_step) for each in (self.state_averager, self.grad_averager) if each
        ]
        self.take_model_weights()  # hivemind's trial step has decayed its copy
        self.opt._opt_called = True  # or the scheduler warns when it catches up with a downloaded step

    def step(self, closure: Callable[[], Any] | None = None, batch_size: int | None = None, **kwargs: Any) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        batch_size = batch_size or self.batch_size_per_step or self.seen_batch_size
        if batch_size is None:
            raise ValueError("The swarm must know your batch size. Pass batch_size_per_step= to peer.optimizer().")
        began = time.monotonic()
        if self.cut_off and self._node.alive and not self._ending:
            self._move_to_new_dht()
        elif not self._giving_up:
            self._step(batch_size * self._ranks, **kwargs)
        self.time_waited += time.monotonic() - began
        self.after_step()
        return loss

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

    @property
    def param_groups(self) -> tuple[dict[str, Any], ...]:
        """Copies, as in hivemind. Trainer always builds a scheduler on them, which needs `initial_lr` to stay."""
        return tuple(
            _Group({"initial_lr": each.get("lr"), **each}, self._warn_of_rate) for each in super().param_groups
        )

    @property
    def state(self) -> dict[Any, Any]:
        """Copies too: Lightning would move the real ones to the GPU, away from the weights that they update."""
        return {key: dict(each) if isinstance(each, dict) else each for key, each in super().state.items()}

    def _should_load_state_from_peers(self) -> bool:
        behind: bool = super()._should_load_state_from_peers()
        self._missed_in_a_row += behind
        if behind and self._missed_in_a_row == _MISSES_BEFORE_WARNING:
            logger.warning(
                "This peer is too slow to contribute: the swarm takes a step before it has downloaded the weights and "
                "finished one batch, so its work is dropped. Try a smaller batch size, or a faster device or link."
            )
        return behind

    def _warn_of_rate(self) -> None:
        if not self._warned_of_rate:
            self._warned_of_rate = True
            logger.info("The learning rate follows the swarm's step, so only peer.optimizer(scheduler=...) sets it.")

    def load_state_from_peers(self, **kwargs: Any) -> None:
        self.downloading = True
        try:
            super().load_state_from_peers(**kwargs)
        finally:
            self.downloading = False
        self._note_new_state()

    def take_swarm_weights(self) -> None:
        """The first download. The model's own weights may be a checkpoint's, whose step we have yet to be told."""
        own = [each.detach().to("cpu", copy=True) for each in self.state_averager.main_parameters]
        before = self._model_versions()
        self.load_state_from_peers()
        self._replaced = (own, self._versions) if self._versions != before else None

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state = dict(state_dict["state"])
        step = state.pop("local_epoch", self.local_epoch)
        if self._replaced is not None and self._replaced[1] == self._model_versions():
            if step <= self.local_epoch:
                return  # the swarm has got at least as far
            with torch.no_grad():
                for parameter, own in zip(self.state_averager.main_parameters, self._replaced[0], strict=True):
                    parameter.copy_(own)
        self.state_averager.local_epoch = step
        self.state_averager._update_scheduler()  # first, so that the saved learning rate is the one that stays
        self.opt.load_state_dict({**state_dict, "state": state})
        self.take_model_weights()
        self.tracker.report_local_progress(self.local_epoch, samples_accumulated=0)
        self.tracker.global_progress.next_fetch_time = 0.0
        if not self.client_mode:
            self.state_averager.state_sharing_priority = self.local_epoch
        self._note_new_state()

    def give_up(self, *, at_once: bool) -> None:
        """From any thread: end the waits of a `step` in progress, and take no further one.

        An all-reduce that is under way is left to finish, unless `at_once`: others' weights depend on it.
        """
        self._ending = True
        self._end_waits(at_once)

    def end_pointless_waits(self, *, pausing: bool) -> None:
        """From any thread: do not wait out a round that we are leaving, or that nobody is left to join."""
        if pausing:
            self.rest()
        elif self.cut_off or self.tracker.alone:
            self._end_waits(at_once=self.cut_off)

    def rest(self) -> None:
        """Leave the swarm's count, so that nobody waits for us at their global steps."""
        self._resting = True
        self.tracker.withdraw()
        self._end_waits(at_once=False)

    def wake(self) -> None:
        """The next `step` downloads whatever we have missed."""
        self._resting, self._missed_in_a_row = False, 0
        if self.grad_averager is not None:
            self.grad_averager.reset_accumulated_grads_()
        self._should_check_synchronization_on_update = True
        self.tracker.rejoin(self.local_epoch)

    @property
    def cut_off(self) -> bool:
        """Whether the DHT process that our averagers and tracker talk to has died."""
        return self.dht is not self._node.dht or not self._node.alive

    @property
    def _giving_up(self) -> bool:
        return self._ending or self._resting or self.cut_off

    def _end_waits(self, at_once: bool) -> None:
        for averager in self._averagers:
            averager.cancel_rounds(running_too=at_once)
            if at_once:
                averager.abandoned.set()

    def _move_to_new_dht(self) -> None:
        state = self.state_dict()
        self._stop_helpers()
        self._start()
        self.load_state_dict(state)
        self.load_state_from_peers()

    def shutdown(self) -> None:
        if not self._is_shut_down:
            self._is_shut_down = self._ending = True
            self._stop_helpers()

    def _stop_helpers(self) -> None:
        self._end_waits(at_once=True)
        self.state_averager.allow_state_sharing = False
        self.tracker.shutdown(goodbye=not self.cut_off)
        for averager in self._averagers:
            averager.end(gracefully=not self.cut_off)
        self.state_averager.step_executor.shutdown(wait=False)

    def close(self) -> None:
        self.shutdown()

    def __del__(self) -> None:
        """Lightning's wrapper inherits this method, and hivemind's would shut us down when a wrapper is dropped."""

    def _make_progress_tracker(self, target_batch_size: int, **options: Any) -> Tracker:
        options |= {"client_mode": self.client_mode, "status_loglevel": self.status_loglevel}
        return Tracker(self.dht, self.run_id, target_batch_size, start=True, **options)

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
        self.group_size = self._missed_in_a_row = 0
        super()._average_gradients_and_load_into_optimizer(control)
        if self.group_size == 0:
            steps = control.result().values()
            self.group_size = len(steps)
            # Matchmaking ignores steps. A peer that downloads weights during a round can join the next one a step
            # late, and hivemind lets it stay there: one update short, and with no time to contribute.
            latest = max((step for step in steps if type(step) is int), default=0)
            if latest > self.local_epoch and not self.delay_grad_averaging:
                raise _Behind(latest)

    def _own_step(self) -> int | None:
        """What we tell a group. Like hivemind, nobody follows a client: its weights cannot be downloaded."""
        return None if self.client_mode else int(self.local_epoch)

    def _catch_up_beyond(self, step: int) -> None:
        for _ in range(_CATCH_UP_TRIES):
            time.sleep(self.tracker.min_refresh_period)  # the others are still applying that step
            self.load_state_from_peers()
            if self.local_epoch > step or self._giving_up:
                return

    def _load_local_gradients_into_optimizer(self) -> None:
        if self._giving_up:
            raise _Abandoned
        if self.tracker.global_progress.num_peers > 1 and not self.tracker.alone:
            logger.warning("Averaging failed at step {}, so it used our own gradients only.", self.local_epoch + 1)
        # So that no round for the weights follows. Two peers who are half a step apart would otherwise each wait in
        # the round that the other has just left, for ever.
        self.group_size = self.tracker.global_progress.num_peers = 1
        super()._load_local_gradients_into_optimizer()

    def _gradients_are_finite(self) -> bool:
        gradients = [each.grad for each in self.state_averager.main_parameters if each.grad is not None]
        return bool(torch.nn.utils.get_total_norm(gradients).isfinite())

    def _model_versions(self) -> list[int]:
        return [parameter._version for parameter in self.state_averager.main_parameters]

    def take_model_weights(self) -> None:
        """hivemind steps its own copy of the weights, and would overwrite a checkpoint loaded into the model."""
        copies = (parameter for group in self.opt.param_groups for parameter in group["params"])
        with torch.no_grad(), self.state_averager.lock_averaged_tensors:
            for parameter, copy in zip(self.state_averager.main_parameters, copies, strict=True):
                copy.copy_(parameter)
        self._versions = self._model_versions()

    def _note_new_state(self) -> None:
        self.completed_step, self._versions = self.local_epoch, self._model_versions()
        self._on_download()
