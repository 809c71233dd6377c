"""What the refresh loop needs of whoever keeps the run's model."""

from typing import Protocol

from swarmpulse.schemas.status import RunStatus
from swarmpulse.swarm.control.orders import Orders
from swarmpulse.swarm.metrics.ledger import Ledger
from swarmpulse.swarm.protocol.standings import ModelFacts


class ModelKeeper(Protocol):
    """It works in a thread of its own. The refresh thread calls these methods, and each returns at once."""

    def before_fold(self, status: RunStatus) -> RunStatus:
        """The last figures, with what it knows better than the peers' reports."""

    def after_fold(self, status: RunStatus) -> RunStatus: ...

    def review(self, orders: Orders, ledger: Ledger, status: RunStatus, *, in_charge: bool) -> ModelFacts:
        """Start whatever is due, and say what peers should know."""

    def needs_peers(self, orders: Orders) -> bool:
        """Whether peers have weights to give or to get after a stop, and so may take long to leave."""

    def is_busy(self, orders: Orders) -> bool:
        """Whether the coordinator must stay for its sake."""

    def close(self) -> None: ...
