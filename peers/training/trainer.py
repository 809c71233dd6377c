"""`swarmpulse peer`: trains the run's task until told to stop."""

import math
import random
import time
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import transformers
from loguru import logger

from swarmpulse.peers.guards.hardware import describe, log_hardware
from swarmpulse.peers.peer.peer import Peer
from swarmpulse.peers.training.architecture import load_config, load_tokenizer
from swarmpulse.peers.training.batching import Batches
from swarmpulse.peers.training.checkpoint import Checkpoints
from swarmpulse.peers.training.corpus import documents
from swarmpulse.peers.training.device import choose_precision, is_out_of_memory
from swarmpulse.peers.training.model import initial_model
from swarmpulse.peers.training.options import TrainerOptions
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.schemas.task import OptimizerChoice
from swarmpulse.swarm.errors import ConfigError, SwarmpulseError, gist
from swarmpulse.swarm.logs import adopt_library_logs

_CHECKPOINT_PERIOD = 300.0


class Trainer:
    def __init__(self, peer: Peer, spec: RunSpec, options: TrainerOptions, device: torch.device) -> None:
        adopt_library_logs()
        transformers.logging.disable_progress_bar()
        task, rng = spec.task, random.Random()  # seeded by the system: no two peers, and no two launches, see the same
        self._peer, self._device = peer, device
        peer.device = describe(device)
        self._dtype = getattr(torch, choose_precision(device, options.precision))
        self._scaler = torch.amp.GradScaler(device.type, enabled=self._dtype == torch.float16)
        log_hardware(device, self._dtype)
        text = documents(task, options.data, rng)
        self._tokenizer = load_tokenizer(task.model)
        self._size = min(options.batch_size, task.target_batch_size)
        self._batches = Batches(text, self._tokenizer, task.sequence_length, rng)
        self._checkpoints = Checkpoints(peer.state_dir, spec)
        saved = self._checkpoints.load()
        self._model = saved[0] if saved else initial_model(task, load_config(task, self._tokenizer))
        self._model.loss_type = self._model.loss_type or "ForCausalLM"  # the default, but without a warning
        torch.nn.Module.to(self._model, device).train()
        torch.manual_seed(rng.getrandbits(63))  # for dropout
        self._optimizer = peer.optimizer(
            self._model,
            partial(_adamw, task.optimizer),
            scheduler=partial(_schedule, task.optimizer),
            state_dict=saved[1] if saved else None,
        )
        if saved:
            logger.info(
                "Resumed from {}, which holds step {}.", self._checkpoints.latest, saved[1]["state"]["local_epoch"]
            )
        count = sum(parameter.numel() for parameter in self._model.parameters())
        logger.info("Training {:,} parameters on {}, from step {}.", count, peer.device, self._optimizer.local_epoch)

    def run(self) -> None:
        saved_at = time.monotonic()
        try:
            while not self._peer._sit_out_pause(self._save_if_asked):
                self._save_if_asked()
                self._train_one_batch()
                if time.monotonic() - saved_at >= _CHECKPOINT_PERIOD:
                    self._save_and_carry_on()
                    saved_at = time.monotonic()
        except Exception:
            self._save_and_carry_on()
            raise
        self._save()

    def _train_one_batch(self) -> None:
        tokens = self._batches.take(self._size)
        loss = self._backward(tokens)
        if loss is not None:
            self._scaler.step(self._optimizer, batch_size=len(tokens))
            self._scaler.update()
        self._optimizer.zero_grad()
        if loss is not None and self._optimizer.skipped_in_a_row == 0:  # one bad batch is not divergence, but many are
            counts = {"samples": len(tokens), "tokens": tokens.numel()}
            self._peer.report(step=self._optimizer.local_epoch, loss=loss, scaler=self._scaler, **counts)

    def _backward(self, tokens: torch.Tensor) -> torch.Tensor | None:
        """None if the batch did not fit."""
        try:
            tokens = tokens.to(self._device)
            with torch.autocast(self._device.type, self._dtype) if self._dtype != torch.float32 else nullcontext():
                loss: torch.Tensor = self._model(input_ids=tokens, labels=tokens, use_cache=False).loss
            self._scaler.scale(loss).backward()
            return loss.detach()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        if self._size == 1:
            raise ConfigError(f"Even one sequence does not fit in the memory of {self._device}. Try another --device.")
        self._size //= 2
        logger.warning("Out of memory, so the micro-batch is now {}.", self._size)
        return None

    def _save_if_asked(self) -> None:
        if self._peer.should_checkpoint() and not self._save_and_carry_on():
            self._peer._checkpoint_failed()

    def _save_and_carry_on(self) -> bool:
        try:
            self._save()
        except SwarmpulseError as error:
            logger.warning("{}", error)
            return False
        return True

    def _save(self) -> None:
        if not self._peer.check_weights(self._model.parameters()):
            return
        step = self._optimizer.local_epoch
        try:
            self._checkpoints.save(self._model, self._tokenizer, self._optimizer.state_dict(), step)
        except Exception as error:  # a full disk is an OSError, a RuntimeError or safetensors' own
            raise SwarmpulseError(
                f"Cannot save to {self._checkpoints.folder}: {gist(error)}. "
                "Any earlier checkpoint there is intact. Check the free space."
            ) from None
        logger.info("Saved step {} to {}", step, self._checkpoints.latest)


def _adamw(choice: OptimizerChoice, groups: Any) -> torch.optim.Optimizer:
    optimizer = torch.optim.AdamW(groups, lr=choice.learning_rate, weight_decay=choice.weight_decay)

    def clip(*_: object) -> None:
        """This runs on the averaged gradient, so every peer clips alike."""
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        torch.nn.utils.clip_grad_norm_(parameters, choice.max_grad_norm)

    optimizer.register_step_pre_hook(clip)
    return optimizer


def learning_rate_factor(choice: OptimizerChoice, step: int) -> float:
    """For the update that follows `step`. The first one is not zero: a global step is too dear to waste."""
    if step < choice.warmup_steps:
        return (step + 1) / choice.warmup_steps
    if choice.schedule == "constant" or choice.total_steps is None:
        return 1.0
    done = min(1.0, (step - choice.warmup_steps) / max(1, choice.total_steps - choice.warmup_steps))
    return 1 - done if choice.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2


def _schedule(choice: OptimizerChoice, optimizer: torch.optim.Optimizer) -> torch.optim.lr_scheduler.LambdaLR:
    return torch.optim.lr_scheduler.LambdaLR(optimizer, partial(learning_rate_factor, choice))
