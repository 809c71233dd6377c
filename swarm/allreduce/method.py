"""All-reduce as a `SyncMethod`. Each function imports what needs PyTorch only when it is called."""

from collections.abc import Mapping, Sequence

from swarmpulse.schemas.status import RunStatus
from swarmpulse.schemas.task import Task
from swarmpulse.swarm.allreduce.bandwidth import allreduce_upload
from swarmpulse.swarm.allreduce.coordinator.keeper import ModelArchiver
from swarmpulse.swarm.metrics.work import with_work
from swarmpulse.swarm.runtime.traffic import Traffic
from swarmpulse.swarm.sync.method import Costs
from swarmpulse.swarm.sync.model_keeper import KeeperContext, ModelKeeper, RunRecords
from swarmpulse.swarm.sync.weight_sync import SyncContext, WeightSync

TITLE = "all-reduce"


def open_peer(context: SyncContext, options: Mapping[str, object]) -> WeightSync:
    from swarmpulse.swarm.allreduce.peer.sync import AllReduceSync

    context.claim_stock_records()
    return AllReduceSync(context, options)


def open_keeper(context: KeeperContext) -> ModelKeeper:
    return ModelArchiver(context)


def with_stored_work(status: RunStatus, database: RunRecords) -> RunStatus:
    return with_work(status)


def costs(task: Task, parameters: int) -> Costs:
    """All-reduce's costs. Main memory holds hivemind's three copies of the weights, and AdamW's two moments."""
    traffic, _ = allreduce_upload(task, parameters)
    return Costs(traffic, traffic, main_memory=20 * parameters, optimizer_state=8 * parameters)


def require_resources(task: Task, tensor_sizes: Sequence[int], caps: Traffic) -> None:
    from swarmpulse.swarm.allreduce.peer import resources

    resources.require_resources(tensor_sizes)
    resources.require_bandwidth(sum(tensor_sizes), task.timing.averaging_timeout, caps)
