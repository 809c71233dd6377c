"""`swarmpulse pause` and `swarmpulse resume`, for a whole run."""

from swarmpulse.peers.coordinator.orders.controls import RunControls
from swarmpulse.peers.coordinator.orders.order import DecisionOrder
from swarmpulse.schemas.decision import Decision


class Pause(DecisionOrder):
    def give(self, run: RunControls) -> Decision:
        return run.decide("pause", self.reason or "paused by the organiser")


class Resume(DecisionOrder):
    def give(self, run: RunControls) -> Decision:
        return run.decide("resume", self.reason or "resumed by the organiser")
