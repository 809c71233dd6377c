"""The organiser's own decisions."""

import time

from swarmpulse.peers.coordinator.database import Database
from swarmpulse.schemas.decision import Action, Decision
from swarmpulse.schemas.status import RunStatus
from swarmpulse.swarm.core.orders import Orders
from swarmpulse.swarm.core.policy import decide
from swarmpulse.swarm.errors import ConfigError

_MAX_REASON = 300


def order(
    database: Database, signer: str, status: RunStatus, action: Action, reason: str, *, at_once: bool
) -> Decision:
    """Record a decision, and return the one that now stands. Stopping again changes nothing, unless it hurries."""
    if len(reason) > _MAX_REASON:
        raise ConfigError(f"The reason has {len(reason)} characters. Shorten it to {_MAX_REASON}.")

    def follow_up(orders: Orders) -> Decision | None:
        if orders.stop is not None and action != "stop":
            raise ConfigError(f"The run has ended ({orders.stop.reason}), so it cannot {action}.")
        if orders.stop is not None and (orders.stop.at_step is None or not at_once):
            return None
        decision = decide(orders, status, action, "organiser", reason, time.time())
        return decision.model_copy(update={"at_step": None}) if at_once else decision

    decision = database.add_decision(signer, follow_up).decision
    assert decision is not None
    return decision
