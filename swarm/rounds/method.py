"""Sparse rounds as a `SyncMethod`. Each function imports what needs PyTorch only when it is called."""

from collections.abc import Mapping, Sequence

from swarmpulse.schemas.chain import TensorInfo
from swarmpulse.schemas.status import RunStatus
from swarmpulse.schemas.task import Task
from swarmpulse.swarm.metrics.credit import with_credit
from swarmpulse.swarm.metrics.work import with_work
from swarmpulse.swarm.runtime.traffic import Traffic
from swarmpulse.swarm.sync.method import Costs
from swarmpulse.swarm.sync.model_keeper import KeeperContext, ModelKeeper, RunRecords
from swarmpulse.swarm.sync.weight_sync import SyncContext, WeightSync

TITLE = "sparse rounds"
_SIGNED_DOCUMENT = 600  # bytes of signed header on each update and step


def open_peer(context: SyncContext, options: Mapping[str, object]) -> WeightSync:
    from swarmpulse.swarm.rounds.peer.sync import SparseSync

    return SparseSync(context, options)


def open_keeper(context: KeeperContext) -> ModelKeeper:
    from swarmpulse.swarm.rounds.coordinator.keeper import SparseRounds

    return SparseRounds(context)


def with_stored_work(status: RunStatus, database: RunRecords) -> RunStatus:
    left_out = {peer for peer, history in database.check_histories().peers.items() if history.left_out}
    return with_work(with_credit(status, database.spec(), database.accepted() or {}, left_out), database.taken())


def costs(task: Task, parameters: int) -> Costs:
    """Memory, disk and traffic; see docs/sparse-rounds.md. The upload assumes that one peer fills a whole step."""
    from swarmpulse.swarm.rounds.codecs import step_codec, update_codec
    from swarmpulse.swarm.rounds.updates import WITNESS_SIZE

    tensors = [TensorInfo(names=[], shape=[parameters], dtype="float32")]
    witnesses = 0 if task.data.source == "files" else (1 + WITNESS_SIZE) * task.target_batch_size
    return Costs(
        upload_per_step=_SIGNED_DOCUMENT + update_codec(tensors).max_size + witnesses,
        download_per_step=_SIGNED_DOCUMENT + step_codec(tensors).max_size,
        device_memory=4 * parameters,  # the error buffer
        coordinator_memory=23 * parameters,
        coordinator_disk=64 * parameters,
    )


def require_resources(task: Task, tensor_sizes: Sequence[int], caps: Traffic) -> None:
    """Refuse nothing: sparse rounds work over any link, and need only memory of the machine."""
