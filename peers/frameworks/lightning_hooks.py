"""The callbacks for Lightning."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from loguru import logger

from swarmpulse.peers.frameworks.hooks import Hooks, PeerHooks
from swarmpulse.peers.frameworks.lightning_base import AnyLightningCallback
from swarmpulse.peers.loop.signals import sigterm_taken_over

if TYPE_CHECKING:
    from swarmpulse.peers.peer.peer import Peer

CHECKPOINT_NAME = "swarmpulse.ckpt"


class LightningHooks(Hooks, AnyLightningCallback):
    """Drives a controller from Lightning's callback events, and has Lightning save and stop when it says so."""

    _checkpoint_path: str | os.PathLike[str] | None = None
    _undo: ExitStack | None = None

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._began(pl_module.device, str(trainer.precision))
        self._controller.find_ranks()
        self._last_step = trainer.global_step
        self._backward_loss = None
        self._undo = ExitStack()
        self._undo.enter_context(sigterm_taken_over())
        # Lightning has no way to veto a save, and a save of ruined weights deletes the last good one.
        for callback in trainer.checkpoint_callbacks:
            for name in "_save_topk_checkpoint", "_save_last_checkpoint":
                if save := getattr(callback, name, None):
                    setattr(callback, name, partial(self._save_unless_ruined, save))
                    self._undo.callback(vars(callback).pop, name, None)
        if self._controller.reason is not None:
            self._stop_fit(trainer)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._batch_samples = self.counts.add_batch(batch)
        self._backward_loss = None

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Any) -> None:
        if _scaler(trainer) is None:  # a fallback if `training_step` returns no loss. A scaled loss would be wrong
            self._backward_loss = loss.detach()

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        self._about_to_step()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        automatic = pl_module.automatic_optimization
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if (loss := self._backward_loss if loss is None else loss) is not None:
            undivided = loss * trainer.accumulate_grad_batches if automatic else loss
            self.counts.add_loss(undivided, weight=self._batch_samples)
        if automatic and trainer.global_step == self._last_step:
            return  # a stop in the middle of an accumulation would not resume
        self._last_step = trainer.global_step
        self._stepped(trainer.global_step, _scaler(trainer))
        last_step = _is_last_step(trainer)
        verdict = self._controller.poll(last_step=last_step)
        if verdict == "pause" and not last_step:
            self._save(trainer)
            stop = self._controller.should_stop(self._controller.should_checkpoint)  # the save above meets any request
            verdict = "stop" if stop else "go"
        if verdict == "stop" or self._controller.should_checkpoint():
            self._save(trainer)
        if verdict == "stop":
            self._stop_fit(trainer)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.sanity_checking:
            self._evaluated(trainer.callback_metrics)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._restore()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._restore():
            for each in trainer.loggers:  # `_ended` may exit the process before Lightning flushes them
                each.save()
            self._ended()

    def _restore(self) -> bool:
        undo = self._undo
        self._undo = None
        if undo is not None:
            undo.close()
        return undo is not None

    def _save(self, trainer: Any) -> None:
        if self._controller.check_weights(trainer.lightning_module.parameters()):
            path = self._checkpoint_path or os.path.join(trainer.default_root_dir, CHECKPOINT_NAME)
            trainer.save_checkpoint(path)
            logger.info("Saved {}", path)

    def _save_unless_ruined(self, save: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
        if self._controller.check_weights(trainer.lightning_module.parameters()):
            save(trainer, *args, **kwargs)

    def _stop_fit(self, trainer: Any) -> None:
        assert self._undo is not None
        trainer.should_stop = True
        # `min_epochs` and `min_steps` would delay the stop, and a last validation could outlast the time left.
        for thing, name, value in [
            (trainer.fit_loop, "min_epochs", None),
            (trainer.fit_loop.epoch_loop, "min_steps", None),
            (trainer, "limit_val_batches", 0),
            *((callback, "strict", False) for callback in trainer.early_stopping_callbacks),
        ]:
            self._undo.callback(setattr, thing, name, getattr(thing, name))
            setattr(thing, name, value)


def _scaler(trainer: Any) -> object:
    return getattr(trainer.precision_plugin, "scaler", None)


def _is_last_step(trainer: Any) -> bool:
    last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
    epoch_ends = trainer.is_last_batch or trainer.fit_loop.epoch_loop.batch_idx + 1 >= trainer.num_training_batches
    return bool(trainer.global_step == trainer.max_steps or (last_epoch and epoch_ends))


class LightningCallback(PeerHooks, LightningHooks):
    """Reports each optimizer step to `peer`, and obeys its run.

    `eval_loss` and `metrics` name what your module logs. The checkpoint goes to `checkpoint_path`, by default
    `swarmpulse.ckpt` in the trainer's `default_root_dir`.
    """

    def __init__(
        self,
        peer: "Peer",
        *,
        checkpoint_path: str | os.PathLike[str] | None = None,
        eval_loss: str = "val_loss",
        metrics: Iterable[str] = (),
        count_samples: Callable[[Any], int] | None = None,
    ) -> None:
        super().__init__(peer, eval_loss, metrics, count_samples)
        self._checkpoint_path = checkpoint_path
