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


def _start(spec: RunSpec, steps: Path, device_name: str) -> Callable[[Path], float]:
    """Returns a function that loads a checkpoint into the task's model, and measures its loss on the held-out data."""
    assert spec.corpus is not None and spec.corpus.held_out is not None
    torch.set_num_threads(max(1, torch.get_num_threads() // 2))
    objective = objective_of(spec.task)
    samples = objective.unpack(blobs_in(steps).get_payload(spec.corpus.held_out))
    model = task_model(spec, device_name)
    device = next(model.parameters()).device
    shared = shared_part(model, spec.task.model)

    @torch.no_grad()
    def held_out_loss(checkpoint: Path) -> float:
        for file in checkpoint.glob("*.safetensors"):
            shared.load_state_dict(load_file(file), strict=False)
        return objective.held_out_loss(model, samples, device)

    return held_out_loss


if __name__ == "__main__":
    serve(_start)
