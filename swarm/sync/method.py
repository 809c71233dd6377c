"""A sync method says how a run's weights stay shared and are kept. `swarm/methods.py` finds a task's."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from swarmpulse.schemas.status import RunStatus
from swarmpulse.schemas.task import Task
from swarmpulse.swarm.runtime.traffic import Traffic
from swarmpulse.swarm.sync.model_keeper import KeeperContext, ModelKeeper, RunRecords
from swarmpulse.swarm.sync.weight_sync import SyncContext, WeightSync


class Costs(NamedTuple):
    """What a method takes, in bytes, beside the model and its gradients."""

    upload_per_step: int
    download_per_step: int
    device_memory: int = 0
    main_memory: int = 0
    optimizer_state: int = 0
    """In a peer's checkpoint."""
    coordinator_memory: int = 0
    coordinator_disk: int = 0


class SyncMethod(Protocol):
    """A module with these names. Importing it must not import PyTorch, which `swarmpulse status` does without."""

    TITLE: str

    def open_peer(self, context: SyncContext, options: Mapping[str, object]) -> WeightSync:
        """A peer's side. `options` are the keywords of `peer.optimizer`."""

    def open_keeper(self, context: KeeperContext) -> ModelKeeper:
        """A coordinator's side."""

    def with_stored_work(self, status: RunStatus, database: RunRecords) -> RunStatus:
        """Add where the computed samples are, as the keeper last stored it."""

    def costs(self, task: Task, parameters: int) -> Costs:
        """For so many trained parameters."""

    def require_resources(self, task: Task, tensor_sizes: Sequence[int], caps: Traffic) -> None:
        """Raise `ConfigError` if a peer on this machine, with these caps on its link, could not take part."""
