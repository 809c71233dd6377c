"""The coordinator's optimizers. `optimizer.py` has the protocol, and `step_rule.py` runs one on a step's updates."""

from collections.abc import Callable, Sequence

from swarmpulse.schemas.chain import TensorInfo
from swarmpulse.swarm.rounds.optimizers.adamw import AdamW
from swarmpulse.swarm.rounds.optimizers.optimizer import ServerOptimizer

OPTIMIZERS: dict[str, Callable[[Sequence[TensorInfo]], ServerOptimizer]] = {"adamw": AdamW}
