"""The coordinator's evaluation subprocess, which computes the held-out loss of each checkpoint that it is sent."""

from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file

from swarmpulse.peers.training.models.adapters import shared_part
from swarmpulse.peers.training.objectives import objective_of
from swarmpulse.peers.training.service import serve, task_model
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.swarm.rounds.chain.files import blobs_in


class HeldOutLoss:
    """Loads a checkpoint into the task's model and measures its loss on the held-out sequences."""

    def __init__(self, spec: RunSpec, steps: Path, device: str) -> None:
        assert spec.corpus is not None and spec.corpus.held_out is not None
        task = spec.task
        self._objective = objective_of(task)
        self._samples = self._objective.unpack(blobs_in(steps).get_payload(spec.corpus.held_out))
        self._model = task_model(spec, device)
        self._device = next(self._model.parameters()).device
        self._shared = shared_part(self._model, task.model)

    @torch.no_grad()
    def loss_of(self, checkpoint: Path) -> float:
        for file in checkpoint.glob("*.safetensors"):
            self._shared.load_state_dict(load_file(file), strict=False)
        return self._objective.held_out_loss(self._model, self._samples, self._device)


def _start(spec: RunSpec, steps: Path, device: str) -> Callable[[Path], float]:
    torch.set_num_threads(max(1, torch.get_num_threads() // 2))
    return HeldOutLoss(spec, steps, device).loss_of


if __name__ == "__main__":
    serve(_start)
