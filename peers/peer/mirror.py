"""Averaging under several ranks: rank 0 steps with the swarm, and the others copy its weights when they change."""

from collections.abc import Callable
from typing import Any

import torch

from swarmpulse.peers.guards.ranks import Ranks


class Mirror:
    def __init__(self, ranks: Ranks, parameters: list[torch.Tensor]) -> None:
        self._ranks, self._parameters = ranks, parameters
        self._versions: list[int] = []

    def sync(self, step: int) -> int:
        """Every rank must call this. It returns rank 0's `step`."""
        leads, versions = self._ranks.rank == 0, [each._version for each in self._parameters]
        shared_step, changed = self._ranks.add_up([step, versions != self._versions] if leads else [0, 0])
        self._versions = versions
        for parameter in self._parameters if changed else ():
            copy = parameter.detach().to("cpu", torch.float32, copy=True).contiguous()
            self._ranks.broadcast(copy)
            if not leads:
                parameter.data.copy_(copy)
        return int(shared_step)


class MirrorOptimizer(torch.optim.Optimizer):
    """What `peer.optimizer` returns on the other ranks. Their gradients reach rank 0 through DDP."""

    def __init__(self, params: list[Any], mirror: Mirror) -> None:
        super().__init__(params, {"lr": 0.0})
        self.local_epoch = 0
        self._mirror = mirror

    def step(self, closure: Callable[[], Any] | None = None, batch_size: int | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure is not None else None
        self.sync()
        return loss

    def sync(self) -> None:
        self.local_epoch = self._mirror.sync(0)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The state lives on rank 0."""
