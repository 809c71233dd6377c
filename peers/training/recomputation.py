"""The coordinator's spot-check subprocess: it recomputes one sequence of an update, on the weights its peer had."""

import math
import time
from collections.abc import Callable
from pathlib import Path

import safetensors.torch
import torch

from swarmpulse.peers.training.models.adapters import shared_part
from swarmpulse.peers.training.objectives import objective_of
from swarmpulse.peers.training.objectives.witness import InputGradients, agreement
from swarmpulse.peers.training.service import serve, task_model
from swarmpulse.schemas.chain import ModelInfo, Snapshot
from swarmpulse.schemas.checks import Check
from swarmpulse.schemas.rounds import Head
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.swarm.protocol.blobs import MissingBlob
from swarmpulse.swarm.rounds.chain.catch_up import Link
from swarmpulse.swarm.rounds.chain.chain import SNAPSHOT_EVERY
from swarmpulse.swarm.rounds.chain.files import blobs_in, links_back_to
from swarmpulse.swarm.rounds.chain.tensors import Weights, split_model
from swarmpulse.swarm.rounds.checks.candidates import SpotCheck
from swarmpulse.swarm.rounds.codecs import step_codec, update_codec
from swarmpulse.swarm.rounds.dealing.dealer import locate
from swarmpulse.swarm.rounds.dealing.shards import shard_digests
from swarmpulse.swarm.sync.weight_sync import Sample

_NEEDED_LEAD = 1 / 3  # a witness must get this far from a guess's agreement towards an honest peer's
_LEAST_HONEST_AGREEMENT = 0.68
_LEAST_CHECKED_LOSS = 1e-3  # below this loss, half precision rounds a gradient away
_LEAST_PARAMETERS = 64_000  # with fewer trained ones, the alignment is not measured


class Recomputation:
    """Runs spot checks on `model`, first setting its weights to the checked step from the chain stored in `steps`."""

    def __init__(self, spec: RunSpec, steps: Path, model: torch.nn.Module) -> None:
        assert spec.corpus is not None
        self._task = spec.task
        self._objective = objective_of(spec.task)
        self._corpus = spec.corpus
        self._store = blobs_in(steps)
        self._shards = shard_digests(self._store, spec.corpus)
        self._model = model
        self._device = next(model.parameters()).device
        self._inputs = InputGradients(model)
        self._shared = shared_part(model, spec.task.model)
        parts = split_model(self._shared, (each for each in self._shared.parameters() if each.requires_grad))
        self._size = sum(each.tensor.numel() for each in parts.trained)
        self._trained = [each.tensor for each in parts.trained]
        self._weights = Weights(self._trained)
        described = [each.describe() for each in parts.trained]
        self._update_codec, self._step_codec = update_codec(described), step_codec(described)
        self._link: Link | None = None

    def check(self, sample: SpotCheck, head: Head) -> Check | None:
        """The result of a spot check, or None if the weights or data are no longer stored or the loss is not finite."""
        if sample.step > head.step:
            return Check(witnessed=False, alignment=None)
        try:
            self._go_to(sample.step, head)
            shard, row = locate(self._corpus, self._task.seed, sample.position)
            sequence = self._objective.unpack(self._store.get(self._shards[shard]))[row]
        except MissingBlob:
            self._link = None
            return None
        loss, signs = self._backward(sequence, sample.position, noisy=False)
        if not math.isfinite(loss):
            return None
        if loss < _LEAST_CHECKED_LOSS:
            return Check(witnessed=True, alignment=None)
        alignment = self._alignment(sample.gradients) if self._size >= _LEAST_PARAMETERS else None
        norm = float(torch.nn.utils.get_total_norm([each.grad for each in self._trained if each.grad is not None]))
        return Check(self._is_witnessed(sample, sequence, signs), alignment, norm if math.isfinite(norm) else None)

    def _go_to(self, step: int, head: Head) -> None:
        at, self._link = self._link, None
        is_near = at is not None and at.step.step >= head.snapshot_step - SNAPSHOT_EVERY // 2
        first = min(step, at.step.step if at and is_near else step, head.snapshot_step)
        links = {link.step.step: link for link in links_back_to(self._store, head.digest, first)}
        if step not in links:
            raise MissingBlob(head.digest)
        if at is None or links.get(at.step.step) != at:
            at = links[head.snapshot_step]
            constants = self._store.get_payload(self._store.get_message(at.step.model, ModelInfo).constants)
            self._shared.load_state_dict(safetensors.torch.load(constants), strict=False)
            self._weights.load(self._store.parts_of(self._store.get_message(head.snapshot, Snapshot).weights))
        low, high = sorted([at.step.step, step])
        for number in range(low + 1, high + 1):
            change = links[number].step.change
            assert change is not None
            self._weights.apply(self._step_codec.decode(self._store.get_payload(change)), 1 if step == high else -1)
        self._link = links[step]

    def _backward(self, sequence: Sample, position: int, *, noisy: bool) -> tuple[float, bytes]:
        """A sequence's loss and witness. `noisy` adds the noise that a peer may have: dropout and half precision."""
        self._model.train(noisy).zero_grad()
        with torch.autocast(self._device.type, torch.bfloat16, enabled=noisy):
            loss = self._objective.loss(self._model, [sequence], self._device)
        torch.autograd.backward(loss)
        return loss.item(), self._inputs.take_signs([position])[0]

    def _is_witnessed(self, sample: SpotCheck, sequence: Sample, signs: bytes) -> bool:
        """Whether the peer's witness matches ours. A poor match fails only if our own noisy pass does far better."""
        lead = agreement(signs, sample.signs) - 0.5
        if lead >= _NEEDED_LEAD * 0.5:
            return True
        ours = agreement(signs, self._backward(sequence, sample.position, noisy=True)[1])
        return ours < _LEAST_HONEST_AGREEMENT or lead >= _NEEDED_LEAD * (ours - 0.5)

    def _alignment(self, gradients: bytes) -> float | None:
        """The recomputed gradient's normalised dot product with the update's signs, so its scale does not matter."""
        sums = [part.alignment(self._trained) for part in self._update_codec.decode(gradients)]
        product, squares = map(sum, zip(*sums, strict=True))
        return float(product / math.sqrt(squares or 1)) if math.isfinite(squares) else None


def _start(spec: RunSpec, steps: Path, device: str) -> Callable[[SpotCheck, Head], tuple[Check | None, float]]:
    torch.set_num_threads(1)
    recomputation = Recomputation(spec, steps, task_model(spec, device))

    def timed_check(sample: SpotCheck, head: Head) -> tuple[Check | None, float]:
        began = time.monotonic()
        return recomputation.check(sample, head), time.monotonic() - began

    return timed_check


if __name__ == "__main__":
    serve(_start)
