"""`swarmpulse stop`."""

from pydantic import Field

from swarmpulse.peers.coordinator.options import Target
from swarmpulse.peers.coordinator.orders.controls import RunControls
from swarmpulse.peers.coordinator.orders.order import DecisionOrder
from swarmpulse.schemas.decision import Decision
from swarmpulse.swarm.runtime.errors import ConfigError


class Stop(DecisionOrder):
    now: bool = Field(False, description="do not wait for peers that average weights to reach an agreed step")
    at_step: Target | None = Field(None, description="let the run go on until this step")

    def give(self, run: RunControls) -> Decision:
        """Stop the run, or plan a stop. One that is in force already stays, unless this one comes sooner."""
        reason = self.reason or "stopped by the organiser"
        step = run.status().step
        with run.database.writing():
            stop = run.database.orders().stop
            if self.at_step is not None:
                if self.now:
                    raise ConfigError("--now and --at_step contradict each other. Give one.")
                if step is not None and self.at_step <= step and stop is None:
                    raise ConfigError(f"The run is at step {step:,} already. Name a later step, or none.")
                return run.decide("stop_at", reason, at_step=self.at_step)
            if self.now and (stop is None or stop.at_step is not None):
                return run.decide("stop", reason, at_step=None)
            return stop or run.decide("stop", reason)
