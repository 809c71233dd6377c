"""The callbacks for `transformers.Trainer`."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

from loguru import logger
from transformers import TrainerCallback

from swarmpulse.peers.frameworks.hooks import Hooks, PeerHooks
from swarmpulse.peers.frameworks.reference_model import share_reference
from swarmpulse.peers.frameworks.trainer_arguments import propose_arguments, seed_apart

if TYPE_CHECKING:
    from swarmpulse.peers.peer.peer import Peer


def calling_trainer() -> Any:
    """The Trainer that is calling a callback, found on the call stack, since it does not pass itself."""
    frame = inspect.currentframe()
    while frame is not None:
        if hasattr(candidate := frame.f_locals.get("self"), "callback_handler"):
            return candidate
        frame = frame.f_back
    return None


class _Tap:
    """Wraps `training_step` to count batches and losses. Its results add up to a step's loss, whatever computes it.

    The other sources will not do: Trainer's log comes every 500 steps and hides NaN, and a model's output lacks the
    loss under label smoothing or a custom `compute_loss`.
    """

    def __init__(self, trainer: Any) -> None:
        self.training_step = trainer.training_step
        self._trainer = trainer
        self.listeners: list[TrainerHooks] = []

    def __call__(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        are_rows = isinstance(inputs, list) and bool(inputs) and isinstance(inputs[0], Mapping)
        if not are_rows:
            self._count(inputs)
        with self._counting_prepared_inputs() if are_rows else nullcontext():
            loss = self.training_step(model, inputs, *args, **kwargs)
        for hooks in self.listeners:
            hooks.counts.add_loss(loss)
        return loss

    def _counting_prepared_inputs(self) -> AbstractContextManager[object]:
        """Count the batch after `_prepare_inputs`, where a trainer such as GRPO's turns prompts into completions."""
        prepare = self._trainer._prepare_inputs
        return patch.object(self._trainer, "_prepare_inputs", lambda rows: self._count(prepare(rows)))

    def _count(self, batch: Any) -> Any:
        for hooks in self.listeners:
            hooks.counts.add_batch(batch)
        return batch


class TrainerHooks(Hooks, TrainerCallback):
    """Drives a controller from Trainer's callback events, and has Trainer save and stop when it says so."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._trainer = trainer = calling_trainer()
        self._pausing = self._stopping = False
        self._began(args.device, "bf16-mixed" if args.bf16 else "fp16-mixed" if args.fp16 else "float32")
        if not isinstance(trainer.training_step, _Tap):
            trainer.training_step = _Tap(trainer)
        if self not in trainer.training_step.listeners:
            trainer.training_step.listeners.append(self)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._about_to_step()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stepped(state.global_step, self._trainer.accelerator.scaler)
        self._protect_checkpoints(control)
        verdict = self._controller.poll(last_step=control.should_training_stop)
        if verdict == "go" and self._controller.should_checkpoint():
            control.should_save = True
            self._protect_checkpoints(control)
        elif verdict == "stop":
            self._stop(control)
        elif verdict == "pause" and not control.should_training_stop:
            self._pausing = True
            control.should_save = True
            control.should_evaluate = False

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._pausing:
            self._pausing = False
            # The save just made also meets any checkpoint request that arrives during the pause.
            if self._controller.should_stop(self._controller.should_checkpoint):
                self._stop(control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Ask for the last checkpoint here, because Trainer always calls this hook when it stops."""
        if self._stopping:
            control.should_save = True
            control.should_evaluate = False
            if args.save_total_limit == 1 and state.best_model_checkpoint is not None:
                args.save_total_limit = 2  # or Trainer ends by deleting all but the best, ours included
        self._protect_checkpoints(control)

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._evaluated(kwargs.get("metrics") or {})

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        tap = self._trainer.training_step
        if isinstance(tap, _Tap):
            tap.listeners.remove(self)
            if not tap.listeners:
                self._trainer.training_step = tap.training_step
        self._ended()

    def _stop(self, control: Any) -> None:
        self._stopping = control.should_training_stop = True
        control.should_save = control.should_evaluate = False

    def _protect_checkpoints(self, control: Any) -> None:
        """Cancel a save of ruined weights, which would rotate good ones away, and an evaluation that may cause one."""
        saving = control.should_save or control.should_evaluate
        if saving and not self._controller.check_weights(self._trainer.model.parameters()):
            control.should_save = control.should_evaluate = False


class TransformersCallback(PeerHooks, TrainerHooks):
    """Reports each optimizer step to `peer`, and obeys its run. `metrics` names evaluation results to publish too."""

    def __init__(
        self,
        peer: "Peer",
        *,
        eval_loss: str = "eval_loss",
        metrics: Iterable[str] = (),
        count_samples: Callable[[Any], int] | None = None,
    ) -> None:
        super().__init__(peer, eval_loss, metrics, count_samples)

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._peer.shared_model is not None:
            seed_apart(calling_trainer(), self._peer.seed)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        super().on_train_begin(args, state, control, **kwargs)
        if (model := self._peer.shared_model) is None:
            return
        share_reference(self._trainer, model.first_adapters, model.optimizer.local_epoch)
        if model.sync is not None:
            propose_arguments(args, model.sync, self._peer.spec)
        if args.data_seed is None and args.seed != self._peer.seed:  # the callback was added to a finished Trainer
            logger.warning(
                "Every peer with this seed sees the same batches. Set TrainingArguments(data_seed=peer.seed)."
            )

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if (model := self._peer.shared_model) is not None:  # Trainer's scheduler has no effect, but its log reads it
            kwargs["lr_scheduler"]._last_lr = [group["lr"] for group in model.optimizer.param_groups]
