"""A model that is trained together with the swarm."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from swarmpulse.peers.peer.rank_broadcast import RankBroadcast
    from swarmpulse.swarm.sync.step_driver import StepDriver
    from swarmpulse.swarm.sync.weight_sync import DealtSequences, SharedOptimizer


@dataclass(frozen=True)
class SharedModel:
    """What `peer.optimizer` has set up on one rank, for the callbacks and the trainer to use."""

    optimizer: "SharedOptimizer"
    driver: "StepDriver"
    broadcast: "RankBroadcast | None"
    dealt: "DealtSequences | None" = None
