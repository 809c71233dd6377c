"""`swarmpulse rollback`."""

import time

from pydantic import Field

from swarmpulse.peers.coordinator.options import StepNumber
from swarmpulse.peers.coordinator.orders.controls import RunControls
from swarmpulse.peers.coordinator.orders.order import Order
from swarmpulse.schemas.spec import Rollback
from swarmpulse.swarm.runtime.errors import ConfigError


class RollBack(Order):
    to_step: StepNumber = Field(description="the step to return to: a recent one, or that of a kept checkpoint")

    def give(self, run: RunControls) -> Rollback:
        run.owner_key("roll it back")
        if not run.database.spec().task.coordinator_steps:
            raise ConfigError("Only a sparse run can be rolled back. Start a new one with --init_from a checkpoint.")
        from swarmpulse.swarm.rounds.chain.rollback import require_kept  # imports PyTorch

        require_kept(run.folder.path, self.to_step)
        with run.database.writing():
            orders = run.database.orders()
            if orders.stop is not None and orders.halt(time.time(), self.to_step, shared=True) is None:
                # Or peers would train their way back to the step that the stop names.
                run.decide("stop", orders.stop.reason, at_step=None, cause=orders.stop.cause)
            spec = run.database.spec()
            order = Rollback(revision=spec.revision + 1, to_step=self.to_step)
            run.revise(
                spec.model_copy(update={"rollback": order}), f"rolled back to step {self.to_step:,}", self.reason
            )
        return order
