"""A model that is trained together with the swarm."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Mapping

    import torch

    from swarmpulse.peers.peer.rank_broadcast import RankBroadcast
    from swarmpulse.swarm.sync.step_driver import StepDriver
    from swarmpulse.swarm.sync.weight_sync import SharedOptimizer, WeightSync


@dataclass(frozen=True)
class SharedModel:
    """What `peer.optimizer` has set up on one rank, for the callbacks and the trainer to use."""

    optimizer: "SharedOptimizer"
    driver: "StepDriver"
    broadcast: "RankBroadcast | None"
    sync: "WeightSync | None" = None
    """Only rank 0 has one."""
    first_adapters: "Mapping[str, torch.Tensor]" = field(default_factory=dict)
    """The model's peft adapters as they were before the swarm's were loaded."""
