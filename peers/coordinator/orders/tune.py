"""`swarmpulse tune`."""

import time

from loguru import logger
from pydantic import Field

from swarmpulse.peers.coordinator.options import Target
from swarmpulse.peers.coordinator.orders.controls import RunControls
from swarmpulse.peers.coordinator.orders.order import Order
from swarmpulse.schemas.task import LearningRate
from swarmpulse.swarm.runtime.errors import ConfigError


class Tune(Order):
    learning_rate: LearningRate | None = Field(
        None, description="the new learning rate, which the schedule then scales"
    )
    target_batch_size: Target | None = Field(None, description="the new number of samples in a step")

    def give(self, run: RunControls) -> None:
        wanted = self.model_dump(exclude={"reason"}, exclude_none=True)
        if not wanted:
            raise ConfigError("Give --learning_rate, --target_batch_size or both.")
        run.owner_key("tune it")
        with run.database.writing():
            spec = run.database.spec()
            if not spec.task.coordinator_steps:
                raise ConfigError("Only a sparse run can be tuned: all-reduce peers each step their own optimizer.")
            old = spec.task.tunables | {"learning_rate": spec.optimizer.learning_rate}
            changes = [f"{name} {old[name]:g} to {new:g}" for name, new in wanted.items() if new != old[name]]
            if changes:
                tuned = spec.chosen(wanted).model_copy(update={"task": spec.task.tuned(wanted)})
                run.revise(tuned, f"tuned {', '.join(changes)}", self.reason)
            if run.database.orders().has_ended(time.time()):
                logger.warning("The run has ended, so this holds only once `swarmpulse extend` reopens it.")
