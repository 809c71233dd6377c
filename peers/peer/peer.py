"""The handle that a training loop holds."""

import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, SupportsFloat, SupportsInt

from loguru import logger

from swarmpulse.peers.peer.batches import Batch
from swarmpulse.peers.peer.membership import Membership
from swarmpulse.peers.peer.options import PeerOptions
from swarmpulse.peers.peer.reporter import Reporter
from swarmpulse.peers.peer.signals import INTERRUPTED, halting_on_signals
from swarmpulse.schemas.report import PeerState, Report
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.schemas.task import Task
from swarmpulse.swarm.core.orders import EXIT_CODES, Halt, Orders
from swarmpulse.swarm.errors import ConfigError
from swarmpulse.swarm.publisher import Publisher
from swarmpulse.swarm.worker import Worker

if TYPE_CHECKING:
    import torch

    from swarmpulse.swarm.hive.optimizer import SwarmOptimizer

_SENTRY_PERIOD = 0.2
_MAX_SKIPPED_BATCHES = 20  # a gradient scaler needs fewer to find its scale


class Peer:
    """A member of a run. Get one from `swarmpulse.join`, and close it, best with `with`."""

    def __init__(self, options: PeerOptions, *, need_spec: bool = False) -> None:
        self._reporter = Reporter(options.name)
        self._state: PeerState = "syncing"
        self._halt: Halt | None = None
        self._optimizer: SwarmOptimizer | None = None
        self._publisher: Publisher | None = None
        with ExitStack() as stack:
            self._member = member = Membership(options, stack, self._report_now, need_spec)
            self.id: str = member.identity.id
            self.run_id: str = member.run.run_id
            self.state_dir: Path = member.folder.path
            self.addresses: list[str] = member.node.addresses()
            self.join_line: str | None = None
            if reason := member.ended_reason():
                self._halt, self._state = Halt("already_ended", f"the run had already ended: {reason}"), "stopping"
                logger.info("There is nothing to do, because {}.", self._halt.reason)
            else:
                stack.enter_context(halting_on_signals(self._end))
                self.join_line = member.announce()
                self._publisher = Publisher(member.node, member.identity, self.run_id, self._compose)
                self._publisher.start()
                stack.callback(self._publisher.close)
            self._stack = stack.pop_all()
        from swarmpulse.swarm.hive.children import before_exit

        before_exit(self.close)

    def report(
        self,
        *,
        step: SupportsInt,
        loss: SupportsFloat | None = None,
        samples: SupportsInt = 0,
        tokens: SupportsInt | None = None,
    ) -> None:
        """Count one batch, whose mean loss is `loss`. This waits neither for the network nor for a GPU."""
        self._reporter.add(Batch.capture(step, loss, samples, tokens, time.monotonic()))
        if self._state == "syncing":
            self._become("training")

    def should_stop(self) -> bool:
        """Whether to leave the training loop. It waits here while the run is paused."""
        if self._state in ("stopping", "left"):
            return True
        while self._review() is None and self._orders.paused:
            self._become("paused")
            self._member.follower.wait_for(lambda orders: not orders.paused, _SENTRY_PERIOD)
        if self._halt is not None:
            self._wind_up(self._halt)
            return True
        if self._state == "paused":
            self._reporter.forget_pace()
            self._become("training")
        self._acknowledge()
        return False

    @property
    def should_save(self) -> bool:
        """False when saving would put something worse in the place of the last checkpoint."""
        self._reporter.wait_for_device()
        if self._reporter.non_finite_at is not None:
            self._review()
            return False
        return self._halt is None or self._halt.ending not in ("diverged", "already_ended")

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self._halt.ending] if self._halt else 0

    @property
    def reason(self) -> str | None:
        """Why training ended, once it has."""
        return self._halt.reason if self._halt else None

    @property
    def spec(self) -> RunSpec | None:
        """The coordinator's description of the run, if there is one."""
        return self._orders.spec

    @property
    def device(self) -> str | None:
        """What this peer trains on, as others see it. It is None unless you set it."""
        return self._reporter.device

    @device.setter
    def device(self, description: str | None) -> None:
        self._reporter.device = description and str(description)

    def optimizer(
        self,
        model: "torch.nn.Module",
        optimizer: Callable[[Any], "torch.optim.Optimizer"] | None = None,
        *,
        scheduler: Callable[[Any], Any] | None = None,
        params: Iterable[Any] | None = None,
        state_dict: dict[str, Any] | None = None,
        **options: Any,
    ) -> "SwarmOptimizer":
        """A `hivemind.Optimizer` for `model`, which now holds the swarm's current weights.

        `optimizer` and `scheduler` are factories; the default is AdamW at the task's learning rate. `options` go to
        hivemind, such as `batch_size_per_step`. The run's task gives the target batch size, compression and timing.
        `state_dict` resumes from a saved `optimizer.state_dict()`, unless the swarm has got further.
        """
        import torch

        from swarmpulse.swarm.hive.optimizer import SwarmOptimizer

        if self._optimizer is not None:
            raise ConfigError("This peer already has an optimizer. To train two models, join once for each.")
        if isinstance(optimizer, torch.optim.Optimizer):
            raise ConfigError("Pass a function that builds the optimizer: lambda params: torch.optim.SGD(params, 0.1)")
        task = self.spec.task if self.spec else Task()
        settings: dict[str, Any] = {"lr": task.optimizer.learning_rate, "weight_decay": task.optimizer.weight_decay}
        self._optimizer = SwarmOptimizer(
            self._member.node,
            self.run_id,
            task,
            self._on_download,
            params=[each for each in model.parameters() if each.requires_grad] if params is None else list(params),
            optimizer=optimizer or partial(torch.optim.AdamW, **settings),
            scheduler=scheduler,
            **options,
        )
        self._stack.callback(self._optimizer.shutdown)
        self._reporter.averaging = True
        sentry = Worker("sentry", self._stand_sentry)
        sentry.start()
        self._stack.callback(sentry.close)
        if state_dict is not None:
            self._optimizer.load_state_dict(state_dict)
        self._optimizer.load_state_from_peers()
        return self._optimizer

    def close(self) -> None:
        """Say goodbye, and end every process and thread that the peer started."""
        if self._state == "left":
            return
        with self._stack:
            self._reporter.wait_for_device()
            if self._reporter.non_finite_at is not None:
                self._review()
            self._reporter.ending = self._halt.ending if self._halt else "finished"
            self._state = "left"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._end(INTERRUPTED)
        elif isinstance(error, Exception):
            self._end(Halt("failed", f"training raised {type(error).__name__}"))
        self.close()

    @property
    def _orders(self) -> Orders:
        return self._member.follower.orders

    def _end(self, halt: Halt) -> None:
        """The first cause stands. Signal handlers call this, so it takes no lock."""
        self._halt = self._halt or halt

    def _review(self) -> Halt | None:
        optimizer = self._optimizer
        if self._reporter.non_finite_at is not None:
            self._end(Halt("diverged", f"the loss was not finite at step {self._reporter.non_finite_at}"))
        elif optimizer is not None and optimizer.skipped_in_a_row >= _MAX_SKIPPED_BATCHES:
            self._end(Halt("diverged", f"{_MAX_SKIPPED_BATCHES} gradients in a row were not finite"))
        elif optimizer is not None and not self._member.node.alive:
            self._end(Halt("disconnected", "the network process died, so averaging cannot go on"))
        elif halt := self._orders.halt(time.time(), optimizer.completed_step if optimizer else None):
            self._end(halt)
        return self._halt

    def _stand_sentry(self) -> float:
        """An averaging round can hold the training thread for minutes, so the orders are also watched from here."""
        assert self._optimizer is not None
        if halt := self._review():
            self._optimizer.give_up(at_once=not halt.shared or self._orders.time_to_settle(time.time()) <= 0)
        if self._orders.stop is not None:
            self._acknowledge()
        return _SENTRY_PERIOD

    def _wind_up(self, halt: Halt) -> None:
        logger.info("Stopping: {}.", halt.reason)
        self._reporter.ending = halt.ending
        self._become("stopping")
        optimizer, spec = self._optimizer, self.spec
        if optimizer is None or spec is None or not halt.shared:
            return
        from swarmpulse.swarm.hive.settling import settle

        optimizer.give_up(at_once=False)
        # A straggler's last step may wait out two rounds.
        if not settle(optimizer, min(3 * optimizer.averaging_timeout, self._orders.time_to_settle(time.time()))):
            logger.warning("Not every peer confirmed the final weights in time, so theirs may differ from ours.")
        self._reporter.jump_to(optimizer.local_epoch)
        if halt.ending == "target":  # we may have seen it before the coordinator did
            self._member.follower.wait_for(lambda orders: orders.stop, 2 * spec.refresh_period + 1)
        self._acknowledge()

    def _become(self, state: PeerState) -> None:
        if state != self._state:
            self._state = state
            self._report_now()
        self._acknowledge()

    def _acknowledge(self) -> None:
        decision = self._orders.decision
        if decision is not None and decision.number > self._reporter.obeyed:
            self._reporter.obeyed = decision.number
            logger.info("The coordinator says {}: {}.", decision.action, decision.reason)
            self._report_now()

    def _report_now(self) -> None:
        if self._publisher is not None:
            self._publisher.nudge()

    def _on_download(self) -> None:
        if self._optimizer is not None:
            self._reporter.jump_to(self._optimizer.local_epoch)

    def _compose(self, periodic: bool) -> Report:
        downloading = self._state == "training" and self._optimizer is not None and self._optimizer.downloading
        return self._reporter.compose("syncing" if downloading else self._state, self.spec, periodic)
