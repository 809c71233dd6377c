"""`swarmpulse checkpoint`."""

from swarmpulse.peers.coordinator.orders.controls import RunControls
from swarmpulse.peers.coordinator.orders.order import DecisionOrder
from swarmpulse.schemas.decision import Decision


class Checkpoint(DecisionOrder):
    def give(self, run: RunControls) -> Decision:
        return run.decide("checkpoint", self.reason or "the organiser asks for a checkpoint")
