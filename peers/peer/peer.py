"""The handle that a training loop holds."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, SupportsFloat

from loguru import logger

from swarmpulse.peers.guards.comfort import Comfort
from swarmpulse.peers.peer.calm import CALM, CalmGuard
from swarmpulse.peers.peer.delegate import Delegate
from swarmpulse.peers.peer.options import PeerOptions
from swarmpulse.peers.peer.reporter import Reporter
from swarmpulse.schemas.report import RUN_PAUSED
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.schemas.status import Standing
from swarmpulse.schemas.task import Task
from swarmpulse.swarm.closing import before_exit
from swarmpulse.swarm.core.orders import Halt
from swarmpulse.swarm.errors import ConfigError, JoinError, SwarmpulseError, gist
from swarmpulse.swarm.follower import Follower

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class _Joined:
    """What rank 0 tells the others. On ranks that Lightning launches, it is empty until training starts."""

    id: str = ""
    run_id: str = ""
    state_dir: Path = Path()
    addresses: tuple[str, ...] = ()
    join_line: str | None = None
    spec: RunSpec | None = None
    already_ended: str | None = None


class Peer(CalmGuard):
    """A member of a run. Get one from `swarmpulse.join`, and close it, best with `with`."""

    id: str
    run_id: str
    state_dir: Path
    addresses: list[str]
    join_line: str | None

    _is_peer = True

    def __init__(self, options: PeerOptions, *, need_spec: bool = False, gpus: list[int] | None = None) -> None:
        self._delegate: Delegate | None = None
        super().__init__(options.own_limit(), Comfort(options, gpus), stop_on_nan=options.stop_on_nan)
        self._reporter = Reporter(self._tally, options.name)
        self._optimizer: Any = None
        self._trains_task = need_spec
        self._sync_ranks: Callable[[], object] = lambda: None
        self._network = self._stack.enter_context(ExitStack())
        with self._stack as stack:
            joined = self._ranks.share(self._join(options, need_spec) if self._ranks.rank == 0 else _Joined())
            if isinstance(joined, SwarmpulseError):
                raise joined
            self._take(joined)
            if self._halt is None:
                self._halt_on_signals()
            self._stack = stack.pop_all()
        before_exit(lambda: self._close(in_step=self._halt is not None))

    def _join(self, options: PeerOptions, need_spec: bool) -> _Joined | SwarmpulseError:
        """A failure is returned, so that it can be raised on every rank."""
        try:
            self._delegate = delegate = Delegate(options, self._reporter, self._tally, self._network, need_spec)
            member = delegate.member
            place = member.identity.id, member.run.run_id, member.folder.path, tuple(member.node.addresses())
            return _Joined(*place, delegate.join_line, delegate.orders.spec, delegate.already_ended)
        except SwarmpulseError as error:
            return error
        except Exception as error:
            if self._ranks.size == 1:
                raise
            return JoinError(f"Rank 0 could not join: {type(error).__name__}: {gist(error)}")

    def _take(self, joined: _Joined) -> None:
        self._joined = joined
        self.id, self.run_id, self.state_dir = joined.id, joined.run_id, joined.state_dir
        self.addresses, self.join_line = list(joined.addresses), joined.join_line
        self._tally.state.max_steps = joined.spec.max_steps if joined.spec else None
        if joined.already_ended is not None and self._halt is None:
            self._halt = self._cause = Halt("already_ended", f"the run had already ended: {joined.already_ended}")
            logger.info("There is nothing to do, because {}.", self._halt.reason)

    def _meet_ranks(self) -> None:
        """Under srun, each task has joined by itself, not knowing that it is a rank. Only rank 0 stays a peer."""
        if self._ranks.rank != 0:
            self._leave()
            self._network.close()
            self._delegate = self._halt = self._cause = None
        self._take(self._ranks.share(self._joined))

    def report_evaluation(self, loss: SupportsFloat, *, samples: int = 0) -> None:
        """Publish the mean loss of an evaluation over `samples`. Under several ranks, rank 0's counts."""
        self._reporter.add_evaluation(float(loss), int(samples))

    def report_metrics(self, metrics: Mapping[str, SupportsFloat]) -> None:
        """Publish up to eight numbers of your own. Each stands until it is reported again."""
        self._reporter.add_metrics(metrics)

    @property
    def spec(self) -> RunSpec | None:
        """The coordinator's description of the run, if there is one."""
        return self._delegate.orders.spec if self._delegate else self._joined.spec

    @property
    def standing(self) -> Standing | None:
        """The run's progress, and this peer's samples, share and rank, as the coordinator last signed them."""
        return self._delegate.credit.standing if self._delegate and self._delegate.credit else None

    @property
    def seed(self) -> int:
        """A seed for this peer's data order. It lasts across restarts, and is the same on all its ranks."""
        return int.from_bytes(hashlib.sha256(self.id.encode()).digest()[:4]) // 2

    @property
    def device(self) -> str | None:
        """What this peer trains on, as others see it. It is None until you or a callback sets it."""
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
    ) -> Any:
        """A `hivemind.Optimizer` for `model`, which now holds the swarm's current weights. Every rank must ask.

        `optimizer` and `scheduler` are factories; the default is AdamW at the task's learning rate. `options` go to
        hivemind, such as `batch_size_per_step`. The run's task gives the target batch size, compression and timing.
        `state_dict` resumes from a saved `optimizer.state_dict()`, unless the swarm has got further.
        """
        import torch

        from swarmpulse.peers.peer.mirror import Mirror, MirrorOptimizer

        if self._optimizer is not None:
            raise ConfigError("This peer already has an optimizer. To train two models, join once for each.")
        if isinstance(optimizer, torch.optim.Optimizer):
            raise ConfigError("Pass a function that builds the optimizer: lambda params: torch.optim.SGD(params, 0.1)")
        groups = [each for each in model.parameters() if each.requires_grad] if params is None else list(params)
        groups = [{**each, "params": list(each["params"])} if isinstance(each, dict) else each for each in groups]
        flat = [tensor for each in groups for tensor in (each["params"] if isinstance(each, dict) else [each])]
        mirror = Mirror(self._ranks, flat) if self._find_ranks() else None
        if mirror is not None and self._ranks.rank != 0:
            made: Any = MirrorOptimizer(groups, mirror)
            self._sync_ranks = made.sync
        else:
            assert self._delegate is not None
            choice = (self.spec.task if self.spec else Task()).optimizer
            adamw = partial(torch.optim.AdamW, lr=choice.learning_rate, weight_decay=choice.weight_decay)
            options |= {"params": groups, "optimizer": optimizer or adamw, "scheduler": scheduler}
            names = {tensor: name for name, tensor in model.named_parameters()}
            made = self._delegate.start_averaging(
                self._find_cause, self._reason_to_hold, names, self._trains_task, ranks=self._ranks.size, **options
            )
            if state_dict is not None:
                made.load_state_dict(state_dict)
            made.take_swarm_weights()
            if mirror is not None:
                made.after_step = self._sync_ranks = lambda: mirror.sync(made.local_epoch)
        self._optimizer, self._calm_until = made, 0.0
        self._sync_ranks()
        return made

    def _quiet_follower(self) -> Follower | None:
        if (delegate := self._delegate) is None or delegate.state != "training" or self._optimizer is not None:
            return None
        orders, soon = delegate.orders, delegate.member.clock.now() + 2 * CALM
        return None if orders.planned_stop or orders.out_of_time(soon) else delegate.member.follower

    def _counted(self) -> None:
        if self._delegate is not None and self._delegate.state == "syncing":
            self._delegate.become("training")

    def _review(self) -> None:
        self._tally.catch_up()
        super()._review()
        if self._delegate is not None and (halt := self._delegate.review()):
            self._end(halt)

    def _reason_to_hold(self) -> str | None:
        return RUN_PAUSED if self._delegate and self._delegate.orders.paused else super()._reason_to_hold()

    def _checkpoint_request(self) -> int:
        number = self._delegate.orders.checkpoint_number if self._delegate else 0
        return number if number > self._reporter.saved else 0

    def _time_waited(self) -> float:
        return float(getattr(self._optimizer, "time_waited", 0.0))

    def _carry_on(self, hold: str | None) -> None:
        self._reporter.pause_reason = hold
        if (delegate := self._delegate) is not None:
            delegate.note_saved(self._checkpoint_taken)  # the loop has come round since it was told, so it has saved
            delegate.become("paused" if hold else "training" if self._held_for else delegate.state)

    def _wind_up(self, halt: Halt) -> None:
        self._calm_until = 0.0
        if self._delegate is not None:
            self._delegate.wind_up(halt)
        if halt.shared:
            self._sync_ranks()

    def _leave(self) -> None:
        self._calm_until = 0.0
        self._reporter.ending = self._halt.ending if self._halt else "finished"
        if self._delegate is not None:
            if self._reporter.ending not in ("failed", "diverged"):
                self._delegate.hand_over_weights(cut_short=lambda: self._own_cause)
            if self._halt is not None and self._halt.shared:
                self._delegate.await_turn_to_leave(cut_short=lambda: self._own_cause)
            self._delegate.state = "left"
