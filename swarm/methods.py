"""The sync methods, by the names that a task gives them."""

from swarmpulse.schemas.task import Task
from swarmpulse.swarm.allreduce import method as allreduce
from swarmpulse.swarm.rounds import method as sparse
from swarmpulse.swarm.sync.method import SyncMethod

METHODS: dict[str, SyncMethod] = {"allreduce": allreduce, "sparse": sparse}


def method_of(task: Task) -> SyncMethod:
    return METHODS[task.sync.method]
