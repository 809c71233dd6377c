"""The interface of a sync method: how a run's weights are shared and kept. `swarm/methods.py` picks one for a task."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from swarmpulse.schemas.status import RunStatus
from swarmpulse.schemas.task import Task
from swarmpulse.swarm.runtime.traffic import Traffic
from swarmpulse.swarm.sync.model_keeper import KeeperContext, ModelKeeper, RunRecords
from swarmpulse.swarm.sync.weight_sync import SyncContext, WeightSync


class Costs(NamedTuple):
    """What a sync method costs, in bytes, beyond the model and its gradients."""

    upload_per_step: int
    download_per_step: int
    device_memory: int = 0
    main_memory: int = 0
    optimizer_state: int = 0
    """The size of the optimizer's state in a peer's checkpoint."""
    coordinator_memory: int = 0
    coordinator_disk: int = 0


class SyncMethod(Protocol):
    """What a sync method's module defines. It must import without PyTorch, which `swarmpulse status` never loads."""

    TITLE: str

    def open_peer(self, context: SyncContext, options: Mapping[str, object]) -> WeightSync:
        """Start the method on a peer. `options` are the keywords of `peer.optimizer`."""

    def open_keeper(self, context: KeeperContext) -> ModelKeeper:
        """Start the method on a coordinator."""

    def with_stored_work(self, status: RunStatus, database: RunRecords) -> RunStatus:
        """`status`, plus what has become of the computed samples, as the keeper last stored it."""

    def costs(self, task: Task, parameters: int) -> Costs:
        """The method's costs for a model with this many trained `parameters`."""

    def require_resources(self, task: Task, tensor_sizes: Sequence[int], caps: Traffic) -> None:
        """Raise `ConfigError` if a peer on this machine, with these caps on its link, could not take part."""
