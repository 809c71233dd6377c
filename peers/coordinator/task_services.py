"""The work on a task's model and data that a coordinator does for its `ModelKeeper`."""

from swarmpulse.peers.coordinator.options import CoordinatorOptions
from swarmpulse.peers.coordinator.startup.context import RunContext
from swarmpulse.swarm.protocol.blobs import BlobStore
from swarmpulse.swarm.runtime.model_process import ModelProcess
from swarmpulse.swarm.sync.kept_models import CHAIN_FOLDER


class TaskServices:
    """Gives a `ModelKeeper` the task's files, data and worker processes. It imports transformers only on demand."""

    def __init__(self, context: RunContext, options: CoordinatorOptions) -> None:
        self._context = context
        self._options = options

    def model_files(self) -> dict[str, bytes]:
        """The config and the tokenizer, by file name."""
        from swarmpulse.peers.training.models.blueprint import Blueprint

        return Blueprint(self._context.spec.task).files()

    def remake_shards(self, store: BlobStore) -> None:
        """Read the organiser's data into `store` again. The same files give the same blobs."""
        from swarmpulse.peers.coordinator.startup.task_start import deal_out
        from swarmpulse.peers.training.models.blueprint import Blueprint

        deal_out(Blueprint(self._context.spec.pinned_task), self._options, store)

    def evaluation(self) -> ModelProcess:
        """A process that answers a checkpoint's folder with its held-out loss."""
        return self._process("swarmpulse.peers.training.evaluation")

    def recomputation(self) -> ModelProcess:
        """A process that answers a sample of an update with its `Check`, and the seconds that it took."""
        return self._process("swarmpulse.peers.training.recomputation")

    def _process(self, module: str) -> ModelProcess:
        context = self._context
        steps = context.folder.path / CHAIN_FOLDER
        return ModelProcess(module, lambda: (context.spec, steps, self._options.eval_device))
