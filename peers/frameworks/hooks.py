"""The base classes that turn Trainer's and Lightning's events into calls on a `LoopController`."""

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from swarmpulse.peers.frameworks.counting import StepCounts
from swarmpulse.peers.loop.controller import LoopController
from swarmpulse.peers.loop.hardware import describe, log_hardware
from swarmpulse.swarm.runtime.errors import ConfigError

if TYPE_CHECKING:
    import torch

    from swarmpulse.peers.peer.peer import Peer


class Hooks:
    """The base of all callbacks: it counts a step's batches, and reports them to a loop's controller."""

    _controller: LoopController
    _count_samples: Callable[[Any], int] | None = None

    def _began(self, device: "torch.device", precision: str) -> None:
        self.counts = StepCounts(self._count_samples)

    def _about_to_step(self) -> None:
        pass

    def _stepped(self, local_step: int, scaler: object) -> None:
        counts = self.counts
        self.counts = StepCounts(self._count_samples)
        step = self._step_to_report(local_step)
        self._controller.report(
            step=step, loss=counts.loss, samples=counts.samples, tokens=counts.tokens, scaler=scaler
        )

    def _step_to_report(self, local_step: int) -> int:
        return local_step

    def _evaluated(self, metrics: Mapping[str, Any]) -> None:
        pass

    def _ended(self) -> None:
        pass


class PeerHooks(Hooks):
    """The base of the callbacks that report to a peer, and use the swarm's step if it shares weights."""

    def __init__(
        self, peer: "Peer", eval_loss: str, metrics: Iterable[str], count_samples: Callable[[Any], int] | None
    ) -> None:
        if not hasattr(peer, "report_evaluation"):
            raise ConfigError(
                f"{type(self).__name__} needs the peer that swarmpulse.join() returned, not {peer!r:.80}."
            )
        self._peer = peer
        self._controller = peer.controller
        self._count_samples = count_samples
        self._eval_loss = eval_loss
        self._metrics = [metrics] if isinstance(metrics, str) else list(metrics)
        peer.report_metrics(dict.fromkeys(self._metrics, 0.0))  # a bad name fails now, not after the first epoch
        peer.report_metrics(dict.fromkeys(self._metrics, float("nan")))

    def _began(self, device: "torch.device", precision: str) -> None:
        super()._began(device, precision)
        self._peer.device = self._peer.device or describe(device)
        log_hardware(device, precision)

    def _about_to_step(self) -> None:
        if (model := self._peer.shared_model) is not None:
            model.driver.seen_batch_size = int(self.counts.samples) or None

    def _step_to_report(self, local_step: int) -> int:
        model = self._peer.shared_model
        return local_step if model is None else model.optimizer.local_epoch

    def _evaluated(self, metrics: Mapping[str, Any]) -> None:
        if self._eval_loss in metrics:
            self._peer.report_evaluation(metrics[self._eval_loss])
        self._peer.report_metrics({name: metrics[name] for name in self._metrics if name in metrics})
