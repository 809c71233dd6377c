"""`swarmpulse extend`."""

import time
from typing import Annotated

from pydantic import Field

from swarmpulse.peers.coordinator.options import Epochs, Target
from swarmpulse.peers.coordinator.orders.controls import RunControls
from swarmpulse.peers.coordinator.orders.order import DecisionOrder
from swarmpulse.schemas.base import Number
from swarmpulse.schemas.decision import Decision
from swarmpulse.swarm.control.extension import extended
from swarmpulse.swarm.runtime.errors import ConfigError
from swarmpulse.swarm.runtime.options import Minutes


class Extend(DecisionOrder):
    more_time: Annotated[Minutes, Field(gt=0)] | None = Field(
        None, description="add this to the time that is left, like 2h"
    )
    time_limit: Minutes | None = Field(None, description="the new time limit, counted from the run's first start")
    max_steps: Target | None = Field(None, description="the new last step")
    epochs: Epochs | None = Field(None, description="the new number of passes over the data")
    max_samples: Target | None = Field(None, description="the new number of samples")
    max_tokens: Target | None = Field(None, description="the new number of tokens")
    target_loss: Number | None = Field(None, description="the new, lower loss")
    target_eval_loss: Number | None = Field(None, description="the new, lower held-out loss")

    def give(self, run: RunControls) -> Decision:
        targets = self.model_dump(exclude={"more_time", *DecisionOrder.model_fields}, exclude_none=True)
        status = run.status()
        run.owner_key("extend it")
        with run.database.writing():
            before = run.database.orders()
            now = time.time()
            try:
                spec, change = extended(before, status, targets, self.more_time, now)
            except ValueError as error:
                raise ConfigError(f"{error}.") from None
            run.database.revise(spec, f"extended: {change}")
            if before.has_ended(now) and run.database.orders().paused:
                run.decide("resume", "the run is reopened")
            return run.decide("extend", self.reason or change)
