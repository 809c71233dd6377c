"""Training under several ranks: rank 0 steps with the swarm, and the others copy its weights when they change."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from swarmpulse.peers.loop.ranks import Ranks
from swarmpulse.swarm.sync.trained_set import TrainedSet


class RankBroadcast:
    """Copies rank 0's parameters and global step to the other ranks. Every rank must make the same calls."""

    def __init__(self, ranks: Ranks, parameters: list[torch.Tensor], model: torch.nn.Module) -> None:
        self.step = 0
        self._ranks = ranks
        self._parameters = parameters
        self._model = model
        trained = set(parameters)
        self._frozen = [each for each in model.parameters() if each not in trained]
        self._versions = [[], _versions_of(self._frozen)]

    def sync(self, step: int, *, buffers_too: bool = False) -> None:
        """Copy rank 0's `step` and changed tensors. `buffers_too` is for the end: DDP copies them at each batch."""
        leads = self._ranks.rank == 0
        versions = [_versions_of(self._parameters), _versions_of(self._frozen)]
        changes = [new != old for new, old in zip(versions, self._versions, strict=True)]
        shared_step, trained_changed, frozen_changed = self._ranks.add_up([step, *changes] if leads else [0, 0, 0])
        self.step = int(shared_step)
        self._versions = versions
        for tensor in [
            *(self._parameters if trained_changed else ()),
            *(self._frozen if frozen_changed else ()),
            *(self._model.buffers() if buffers_too else ()),
        ]:
            copy = tensor.detach().to("cpu", copy=True).contiguous()
            self._ranks.broadcast(copy.view(-1).view(torch.uint8))
            if not leads:
                tensor.data.copy_(copy)


def _versions_of(tensors: Iterable[torch.Tensor]) -> list[int]:
    return [each._version for each in tensors]


class FollowingOptimizer(torch.optim.Optimizer):
    """What `peer.optimizer` returns on the other ranks. Their gradients reach rank 0 through DDP."""

    def __init__(self, params: list[Any], broadcast: RankBroadcast, trained: TrainedSet) -> None:
        super().__init__(params, {"lr": 0.0})
        self._broadcast = broadcast
        self._trained = trained

    @property
    def local_epoch(self) -> int:
        return self._broadcast.step

    def step(self, closure: Callable[[], Any] | None = None, batch_size: int | None = None) -> Any:
        self._trained.require_unchanged()
        with torch.enable_grad():
            loss = closure() if closure is not None else None
        self._broadcast.sync(0)
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Do nothing: the optimizer's state lives on rank 0."""
