"""`join`, and the handle that it gives a training loop."""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, SupportsFloat, SupportsInt

from swarmpulse.peers.loop.controller import LoopController
from swarmpulse.peers.loop.failures import uncaught_exception
from swarmpulse.peers.loop.hardware import log_hardware
from swarmpulse.peers.loop.throttle import Throttle
from swarmpulse.peers.loop.train_state import TrainState
from swarmpulse.peers.peer.link import Joined, PeerLink
from swarmpulse.peers.peer.options import PeerOptions
from swarmpulse.peers.peer.shared_model import SharedModel
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.schemas.status import Standing
from swarmpulse.swarm.runtime.closing import before_exit
from swarmpulse.swarm.runtime.errors import ConfigError
from swarmpulse.swarm.runtime.options import Duration

if TYPE_CHECKING:
    import torch


class Peer:
    """A member of a run. Get one from `swarmpulse.join`, and close it, best with `with`.

    `controller`, `participant` and `shared_model` are for swarmpulse's own code, and may change between releases.
    """

    id: str
    run_id: str
    state_dir: Path
    addresses: list[str]
    join_line: str | None

    def __init__(self, options: PeerOptions, *, volunteer: bool = False, gpus: list[int] | None = None) -> None:
        self._volunteer = volunteer
        self._start_over = options.start_over
        self.shared_model: SharedModel | None = None
        self.controller = controller = LoopController(
            options.own_limit(), Throttle(options, gpus), stop_on_nan=options.stop_on_nan, of_peer=True
        )
        with controller.resources as resources:  # closed only if the join fails
            self._link = controller.link = PeerLink(options, controller, self._take, volunteer=volunteer)
            self.participant = self._link.participant
            if controller.halt is None:
                controller.stop_on_signals()
            controller.resources = resources.pop_all()
        before_exit(self._close_at_exit)

    def report(
        self,
        *,
        step: SupportsInt,
        loss: SupportsFloat | None = None,
        samples: SupportsInt = 0,
        tokens: SupportsInt | None = None,
        scaler: Any = None,
    ) -> None:
        """Count one batch, whose mean loss is `loss`. This waits neither for the network nor for a GPU.

        With an enabled gradient `scaler`, a loss that is not finite is an overflow that the scaler skips.
        """
        self.controller.report(step=step, loss=loss, samples=samples, tokens=tokens, scaler=scaler)

    def report_evaluation(self, loss: SupportsFloat, *, samples: int = 0) -> None:
        """Publish the mean loss of an evaluation over `samples`. Under several ranks, rank 0's counts."""
        self._link.reporter.add_evaluation(float(loss), int(samples))

    def report_metrics(self, metrics: Mapping[str, SupportsFloat]) -> None:
        """Publish up to 32 numbers of your own. Each stands until it is reported again."""
        self._link.reporter.add_metrics(metrics)

    def should_stop(self) -> bool:
        """Whether to leave the training loop. Every rank must ask, and all get one answer. It waits while paused."""
        return self.controller.should_stop()

    def should_checkpoint(self) -> bool:
        """True once for each `swarmpulse checkpoint`. Ask after `should_stop`, and all ranks get one answer."""
        return self.controller.should_checkpoint()

    def check_weights(self, parameters: Iterable["torch.Tensor"]) -> bool:
        """Whether these weights are fit to save: a step can ruin them at a finite loss. Every rank must ask."""
        return self.controller.check_weights(parameters)

    @property
    def should_save(self) -> bool:
        """False when saving would put something worse in the place of the last checkpoint."""
        return self.controller.should_save

    @property
    def exit_code(self) -> int:
        return self.controller.exit_code

    @property
    def reason(self) -> str | None:
        """Why training ended, once it has."""
        return self.controller.reason

    @property
    def train_state(self) -> TrainState:
        self.controller.tally.catch_up()
        return self.controller.tally.state

    @property
    def spec(self) -> RunSpec | None:
        """The coordinator's description of the run, if there is one."""
        participant = self._link.participant
        return participant.orders.spec if participant else self._link.joined.spec

    @property
    def standing(self) -> Standing | None:
        """The run's progress, and this peer's samples, share and rank, as last signed. None while it is banned."""
        participant = self._link.participant
        return participant.poller.standing if participant and participant.poller else None

    @property
    def seed(self) -> int:
        """A seed for this peer's data order. It lasts across restarts, and is the same on all its ranks."""
        return int.from_bytes(hashlib.sha256(self.id.encode()).digest()[:4]) // 2

    @property
    def device(self) -> str | None:
        """What this peer trains on, as others see it. While it is None, they see the device in use."""
        return self._link.reporter.device

    @device.setter
    def device(self, description: str | None) -> None:
        self._link.reporter.device = description and str(description)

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
        """An optimizer that trains `model` with the swarm, whose current weights it now holds. Every rank must ask.

        In a sparse run the coordinator steps the task's optimizer, and `batch_size_per_step` is the only option. In an
        all-reduce run this is a `hivemind.Optimizer`: `optimizer` and `scheduler` are factories, the default being
        AdamW at the task's learning rate, and `options` go to hivemind.
        `state_dict` resumes from a saved `optimizer.state_dict()`, unless the swarm has got further.
        """
        import torch

        from swarmpulse.peers.peer.sync_setup import SyncRequest, share_model

        if self.shared_model is not None:
            raise ConfigError("This peer already has an optimizer. To train two models, join once for each.")
        if isinstance(optimizer, torch.optim.Optimizer):
            raise ConfigError("Pass a function that builds the optimizer: lambda params: torch.optim.SGD(params, 0.1)")
        options |= {"optimizer": optimizer, "scheduler": scheduler}
        request = SyncRequest(model, params, state_dict, options, of_task=self._volunteer, start_over=self._start_over)
        self.controller.find_ranks()
        self.shared_model = self._link.model = share_model(request, self._link.participant, self.controller)
        return self.shared_model.optimizer

    def close(self) -> None:
        self.controller.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.controller.close_after(error)

    def _close_at_exit(self) -> None:
        if (error := uncaught_exception()) is not None and not self.controller.is_closed:
            self.controller.close_after(error)
        self.controller.close(in_step=self.controller.may_exit_in_step)

    def _take(self, joined: Joined) -> None:
        self.id = joined.id
        self.run_id = joined.run_id
        self.state_dir = joined.state_dir
        self.addresses = list(joined.addresses)
        self.join_line = joined.join_line


def join(
    initial_peers: str | Sequence[object] | None = None,
    *,
    run_id: str | None = None,
    coordinator: str | None = None,
    invitation: str | PathLike[str] | None = None,
    name: str | None = None,
    state_dir: str | PathLike[str] | None = None,
    client_mode: bool = False,
    host_maddrs: str | Sequence[object] | None = None,
    announce_maddrs: str | Sequence[object] | None = None,
    identity_path: str | PathLike[str] | None = None,
    use_auto_relay: bool = False,
    use_ipfs: bool = False,
    nat_port_map: bool = False,
    join_timeout: Duration | None = None,
    time_limit: Duration | None = None,
    pre_terminate_time: Duration | None = None,
    max_gpu_temp: float | None = None,
    resume_gpu_temp: float | None = None,
    train_on_battery: bool = True,
    active_hours: str | None = None,
    duty_cycle: float = 1.0,
    max_upload: float | None = None,
    max_download: float | None = None,
    volunteer_key: str | PathLike[str] | None = None,
    stock_records: bool = False,
    start_over: bool = False,
    stop_on_nan: bool = True,
    dht: object = None,
) -> Peer:
    """Join a run. The keywords are the flags of `swarmpulse peer`. Under torchrun, every rank must call this.

    Unlike the command, it does not pause for heat or the battery unless you ask.
    `dht` is a running `hivemind.DHT` of your own, to use instead of a new one.

    Raises `ConfigError` for a bad argument and `JoinError` if the run cannot be reached. Once it has returned, no
    network failure raises.
    """
    peer = Peer(PeerOptions.parse(locals()))
    log_hardware()
    return peer
