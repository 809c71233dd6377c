"""`swarmpulse peer`: trains the run's task until told to stop."""

import random
import time
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import transformers
from loguru import logger

from swarmpulse.peers.loop.hardware import describe, log_hardware
from swarmpulse.peers.peer.peer import Peer
from swarmpulse.peers.training.checkpoint import Checkpoints
from swarmpulse.peers.training.data.files import Splits, check_data_flag
from swarmpulse.peers.training.data.own_data import OwnData
from swarmpulse.peers.training.device import choose_precision, is_out_of_memory
from swarmpulse.peers.training.memory import base_dtype, device_memory, footprint
from swarmpulse.peers.training.micro_batch import MicroBatch
from swarmpulse.peers.training.models.adapters import shared_part
from swarmpulse.peers.training.models.blueprint import Blueprint
from swarmpulse.peers.training.needs import require_room, volunteer_needs
from swarmpulse.peers.training.objectives import objective_of, read_task_data
from swarmpulse.peers.training.objectives.witness import InputGradients
from swarmpulse.peers.training.options import TrainerOptions
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.swarm.runtime.errors import ConfigError, SwarmpulseError, gist
from swarmpulse.swarm.runtime.logs import adopt_library_logs
from swarmpulse.swarm.sync.weight_sync import Sample, SampleSource

_CHECKPOINT_PERIOD = 300.0


class Trainer:
    """Builds the model and the data that a run's task describes, and trains and saves until the peer stops."""

    def __init__(self, peer: Peer, spec: RunSpec, options: TrainerOptions, device: torch.device) -> None:
        if spec.own_model:
            raise ConfigError("This run trains the organiser's own model, which this command lacks. Use their script.")
        adopt_library_logs()
        transformers.logging.disable_progress_bar()
        task = spec.pinned_task
        check_data_flag(task.data, options.data)
        rng = random.Random()  # seeded by the OS, so the data order differs between peers and between launches
        self._peer = peer
        self._device = device
        self._objective = objective_of(task)
        peer.device = describe(device)
        self._dtype = getattr(torch, choose_precision(device, options.precision, frozen_base=bool(task.model.lora)))
        self._scaler = torch.amp.GradScaler(device.type, enabled=self._dtype == torch.float16)
        log_hardware(device, self._dtype)
        blueprint = Blueprint(task, spec.start)
        self._check_needs(blueprint, options.max_gpu_memory)
        own_data = None if spec.corpus else _own_data(blueprint, options.data, peer.state_dir, rng)
        self._files = blueprint.files()
        memory = device_memory(device, options.max_gpu_memory)
        self._micro_batch = MicroBatch(
            options.batch_size, task.target_batch_size, footprint(blueprint, self._dtype), memory
        )
        self._checkpoints = Checkpoints(peer.state_dir, spec)
        logger.info("Loading the model{}.", ", which may first be downloaded" * task.model.has_hub_weights)
        state = self._build_model(blueprint)
        torch.manual_seed(rng.getrandbits(63))  # for dropout
        logger.info("Catching up with the run's weights.")
        self._optimizer = peer.optimizer(self._shared, state_dict=state)
        assert peer.shared_model is not None and peer.shared_model.sync is not None  # a volunteer is one rank
        self._driver = peer.shared_model.driver
        self._dealt = None if own_data else peer.shared_model.sync.dealt_samples(self._objective.unpack)
        self._inputs = InputGradients(self._base) if self._dealt else None
        data = own_data or self._dealt
        assert data is not None
        self._data = data
        if state:
            logger.info(
                "Resumed from {}, which holds step {}.", self._checkpoints.latest, state["state"]["local_epoch"]
            )
        count = blueprint.trainable_parameters
        logger.info("Training {:,} parameters on {}, from step {}.", count, peer.device, self._optimizer.local_epoch)

    def run(self) -> None:
        saved_at = time.monotonic()
        try:
            while not self._peer.controller.should_stop(self._save_if_asked):
                self._save_if_asked()
                self._train_one_batch()
                if time.monotonic() - saved_at >= _CHECKPOINT_PERIOD:
                    self._try_to_save()
                    saved_at = time.monotonic()
        except Exception:
            self._try_to_save()
            raise
        self._save()

    def _check_needs(self, blueprint: Blueprint, gpu_cap: int | None) -> None:
        needs = volunteer_needs(blueprint, self._device, self._dtype)
        logger.bind(lasting=True).info("This run takes about {}.", needs.describe(self._device))
        if warning := require_room(needs, self._device, self._peer.state_dir, gpu_cap):
            logger.warning("{}", warning)

    def _build_model(self, blueprint: Blueprint) -> dict[str, Any] | None:
        """Builds the model, from the latest checkpoint if there is one, and returns that one's optimizer state."""
        choice = blueprint.task.model
        saved = None if choice.lora else self._checkpoints.load()
        self._base = saved[0] if saved else blueprint.base(base_dtype(choice, self._dtype))
        self._model = blueprint.with_adapters(self._base)
        try:
            torch.nn.Module.to(self._model, self._device).train()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise ConfigError(
                f"The model does not fit in the memory of {self._device}. Try another --device."
            ) from None
        self._shared = shared_part(self._model, choice)
        self._use_checkpointing()
        return saved[1] if saved else self._checkpoints.load_adapters(self._shared)

    def _use_checkpointing(self) -> None:
        if self._micro_batch.checkpointing and self._base.supports_gradient_checkpointing:
            with warnings.catch_warnings(action="ignore"):  # some supported releases lack the method's new name
                self._base.gradient_checkpointing_enable({"use_reentrant": False})
            logger.info("To save memory, activations are computed twice (gradient checkpointing).")

    def _train_one_batch(self) -> None:
        if (batch := self._data.take(self._micro_batch.size)) is None:
            return
        loss = self._backward(batch)
        if loss is not None:
            self._step_optimizer(len(batch))
        self._optimizer.zero_grad()
        if loss is not None:
            counts = {"samples": len(batch), "tokens": self._objective.count_tokens(batch)}
            loss = None if self._driver.skipped_in_a_row else loss  # one bad batch is not divergence, but many are
            self._peer.report(step=self._optimizer.local_epoch, loss=loss, scaler=self._scaler, **counts)

    def _step_optimizer(self, samples: int) -> None:
        if self._dealt and self._inputs:
            self._dealt.witness(self._inputs.take_signs)
        account = self._driver.account
        before = account.computed
        self._scaler.step(self._optimizer, batch_size=samples)
        self._scaler.update()
        if account.computed == before:  # the scaler skipped the step because the gradients overflowed
            account.compute(samples)
            account.drop(samples, "non_finite")

    def _backward(self, batch: Sequence[Sample]) -> torch.Tensor | None:
        """The loss, after the forward and backward pass. If memory runs out, shrinks the batch and returns None."""
        assert self._peer.spec is not None
        began = time.monotonic()
        try:
            with torch.autocast(self._device.type, self._dtype) if self._dtype != torch.float32 else nullcontext():
                loss = self._objective.loss(self._model, batch, self._device)
            self._scaler.scale(loss).backward()
            loss = loss.detach().cpu()  # waits for the device, as the optimizer's step would anyway
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        else:
            self._micro_batch.note_batch(len(batch), time.monotonic() - began, self._peer.spec.task.target_batch_size)
            return loss
        was_one = self._micro_batch.size == 1
        if not self._micro_batch.shrink():
            raise ConfigError(f"Even one sequence does not fit in the memory of {self._device}. Try another --device.")
        if was_one:
            self._use_checkpointing()
        else:
            logger.warning("Out of memory, so the micro-batch is now {}.", self._micro_batch.size)
        return None

    def _save_if_asked(self) -> None:
        if self._peer.should_checkpoint() and not self._try_to_save():
            self._peer.controller.checkpoint_failed()

    def _try_to_save(self) -> bool:
        try:
            self._save()
        except SwarmpulseError as error:
            logger.warning("{}", error)
            return False
        return True

    def _save(self) -> None:
        if not self._peer.check_weights(each for each in self._shared.parameters() if each.requires_grad):
            return
        step = self._optimizer.local_epoch
        try:
            self._checkpoints.save(self._shared, self._files, self._optimizer.state_dict(), step)
        except Exception as error:  # a full disk is an OSError, a RuntimeError or safetensors' own
            raise SwarmpulseError(
                f"Cannot save to {self._checkpoints.folder}: {gist(error)}. "
                "Any earlier checkpoint there is intact. Check the free space."
            ) from None
        logger.bind(lasting=self._peer.reason is not None).info("Saved step {} to {}", step, self._checkpoints.latest)


def _own_data(blueprint: Blueprint, files: list[Path], folder: Path, rng: random.Random) -> SampleSource:
    adopt_library_logs()
    logger.info("Reading the data.")
    reading = read_task_data(blueprint.task, Splits(files, [], []), blueprint.tokenizer, blueprint.vocabulary)
    return OwnData(reading, folder, rng)
