"""Writes the head of a sparse run's chain as a checkpoint that PyTorch and transformers open."""

import math
import time
from collections.abc import Iterator
from pathlib import Path

import safetensors.torch
import torch
from loguru import logger

from swarmpulse.schemas.chain import TensorInfo
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.schemas.stored import (
    ADAPTER_CONFIG_FILE,
    ADAPTER_FILE,
    CHAIN_STATE_FILE,
    RULE_STATE_FILE,
    WEIGHTS_FILE,
    ChainState,
    CheckpointInfo,
)
from swarmpulse.schemas.task import OptimizerChoice
from swarmpulse.swarm.control.orders import Orders
from swarmpulse.swarm.protocol.blobs import MissingBlob
from swarmpulse.swarm.protocol.fingerprint import fingerprint
from swarmpulse.swarm.rounds.chain.chain import Chain, StepWeights
from swarmpulse.swarm.rounds.chain.files import DAMAGED_FOLDER
from swarmpulse.swarm.rounds.chain.salvage import note_damage
from swarmpulse.swarm.rounds.optimizers.rule_state import load_rule_state, save_rule_state
from swarmpulse.swarm.rounds.optimizers.step_rule import StepRule
from swarmpulse.swarm.runtime.errors import ConfigError, gist
from swarmpulse.swarm.runtime.files import NewerFormat, load_stored, set_aside
from swarmpulse.swarm.sync.kept_models import CHAIN_FOLDER, KeptModels, step_of
from swarmpulse.swarm.sync.model_keeper import Timeline

_TIME_SHARE = 0.005
_LEAST_PERIOD = 1.0
_RETRY_PERIOD = 10.0


class ChainCheckpoints:
    """Writes checkpoints. No step depends on them, so during training `latest` is written only as often as is cheap."""

    def __init__(self, state_dir: Path, timeline: Timeline, orders: Orders) -> None:
        self.final: str | None = None
        """The digest of the step that `final` is known to hold."""
        self._models = KeptModels(state_dir)
        self._timeline = timeline
        self._written: str | None = None
        self._state_dir = state_dir
        self.rollback = self._rollback_of_latest(orders.spec)
        """The rollback revision of the step in `latest`."""
        self._request = orders.checkpoint_number
        self._due_at = self._retry_at = -math.inf

    def restore_rule(self, chain: Chain, choice: OptimizerChoice) -> StepRule:
        """A `StepRule` with the optimizer's state from the newest checkpoint that has one and is not past the head."""
        rule = StepRule(chain.info.parameters, choice)
        head = chain.link.step
        for path in self._models.files_up_to(head.step, RULE_STATE_FILE):
            try:
                if load_rule_state(rule, head.model, path):
                    break
            except NewerFormat:
                raise
            except ConfigError:
                set_aside(path, self._state_dir / CHAIN_FOLDER / DAMAGED_FOLDER)
                note_damage(self._state_dir, f"The optimizer's state of step {step_of(path.parent):,} was damaged.")
        return rule

    def review(self, chain: Chain, rule: StepRule | None, orders: Orders, *, at_rest: bool, final: bool) -> None:
        """Write a checkpoint if one is due. `at_rest` says that no further step is on its way."""
        assert orders.spec is not None
        digest = chain.link.digest
        step = chain.link.step.step
        every = orders.spec.checkpoint_every
        is_ordered = orders.checkpoint_number > self._request
        asked = is_ordered or (every is not None and step % every == 0)
        is_urgent = asked or at_rest or final or chain.link.step.rollback != self.rollback
        is_due = digest != self._written and (is_urgent or time.monotonic() >= self._due_at)
        if (is_due or is_ordered or (final and digest != self.final)) and time.monotonic() >= self._retry_at:
            try:
                self._keep(chain, rule, orders.spec, final=final, asked=asked)
            except (OSError, MissingBlob, safetensors.SafetensorError) as error:
                self._retry_at = time.monotonic() + _RETRY_PERIOD
                problem = f"Cannot write the model to {self._models.folder}: {gist(error)}."
                logger.warning("{} No step is lost, and it is tried again. Check the free space.", problem)
        self._request = orders.checkpoint_number

    def _rollback_of_latest(self, spec: RunSpec | None) -> int:
        """The rollback revision in `latest`. If that is damaged, the spec's, so that no rollback is applied twice."""
        path = self._models.latest / CHAIN_STATE_FILE
        try:
            return load_stored(path, ChainState).rollback if path.exists() else 0
        except NewerFormat:
            raise
        except ConfigError:
            return spec.rollback.revision if spec and spec.rollback else 0

    def _keep(self, chain: Chain, rule: StepRule | None, spec: RunSpec, *, final: bool, asked: bool) -> None:
        step = chain.link.step.step
        if chain.link.digest != self._written:
            began = time.monotonic()
            with self._models.draft() as draft:
                weights = write_checkpoint(chain.weights(), draft)
                if rule is not None:
                    save_rule_state(rule, chain.link.step.model, draft / RULE_STATE_FILE)
                if chain.link.step.rollback != self.rollback:
                    self._models.undo_after(min(step, spec.rollback.to_step if spec.rollback else step))
                info = CheckpointInfo(run_id=spec.run_id, step=step, fingerprint=weights)
                self._models.install(draft, info, final=False)
            self.rollback = chain.link.step.rollback
            self._written = chain.link.digest
            self._due_at = time.monotonic() + max(_LEAST_PERIOD, (time.monotonic() - began) / _TIME_SHARE)
        if final:
            self._models.mark_final()
            self.final = chain.link.digest
        if asked:
            self._models.mark_asked()
        if asked or final:
            logger.info(
                "Kept the model of step {:,} in {}", step, self._models.folder / ("final" if final else "latest")
            )
            self._timeline.note_kept(step)


def write_checkpoint(weights: StepWeights, folder: Path) -> str:
    """Write one step's model files into `folder`. Returns the fingerprint of the trained parameters."""
    info = weights.info
    parameters = list(_cut(weights.vector, info.parameters))
    constants = safetensors.torch.load(weights.store.get_payload(info.constants))
    tensors = {}
    for described, tensor in zip(
        [*info.parameters, *info.buffers], [*parameters, *_cut(weights.buffers, info.buffers)], strict=True
    ):
        first, *tied = described.names
        tensors[first] = tensor
        if not info.files:  # `from_pretrained` ties weights by itself, but a strict `load_state_dict` needs each name
            tensors |= {name: tensor.clone() for name in tied}
    has_adapters = ADAPTER_CONFIG_FILE in info.files
    files = {ADAPTER_FILE: tensors, WEIGHTS_FILE: constants} if has_adapters else {WEIGHTS_FILE: constants | tensors}
    for name in filter(files.get, files):
        safetensors.torch.save_file(files[name], folder / name, metadata={"format": "pt"})
    for name, content in info.files.items():
        (folder / name).write_bytes(weights.store.get_payload(content))
    step = weights.link.step
    description = weights.store.get(step.model)
    state = ChainState(
        rollback=step.rollback,
        credit=dict(weights.credit),
        returned=weights.returned,
        description=description,
        step=step,
    )
    (folder / CHAIN_STATE_FILE).write_text(state.model_dump_json())
    return fingerprint(parameters)


def _cut(vector: torch.Tensor, tensors: list[TensorInfo]) -> Iterator[torch.Tensor]:
    for described, values in zip(tensors, vector.split([each.size for each in tensors]), strict=False):
        yield values.view(described.shape).to(getattr(torch, described.dtype))
