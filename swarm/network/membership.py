"""A peer's place in a run, once it has joined."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from swarmpulse.schemas.admission import Pass
from swarmpulse.schemas.calls import Offer
from swarmpulse.schemas.status import Standing
from swarmpulse.swarm.control.orders import Orders
from swarmpulse.swarm.network.subscriber import Subscriber
from swarmpulse.swarm.protocol.admission import REFUSALS
from swarmpulse.swarm.protocol.identity import Identity
from swarmpulse.swarm.protocol.standings import open_standing
from swarmpulse.swarm.runtime.clock import SwarmClock
from swarmpulse.swarm.runtime.state_folder import StateFolder

if TYPE_CHECKING:
    from swarmpulse.swarm.dht.node import Node


@dataclass(frozen=True)
class Membership:
    """A peer's folder, identity and node, and the run that it follows. Any thread may use it."""

    folder: StateFolder
    identity: Identity
    admission: Pass | None
    clock: SwarmClock
    node: "Node"
    run: Offer
    seeds: list[str]
    """The initial peers that answered."""
    subscriber: Subscriber

    @property
    def orders(self) -> Orders:
        return self.subscriber.orders

    def ask_standing(self) -> Standing | None:
        """This peer's verified standing, from the first coordinator that gives one."""
        for signer, contact in self.subscriber.coordinators.items():
            raw = self.node.ask_standing(contact, self.identity.id)
            if standing := open_standing(raw, self.run.run_id, signer, self.identity.id, self.clock.now()):
                return standing
        return None

    def shut_out(self) -> str | None:
        """Why this peer may take no further part: its invitation no longer holds, or its release is too old."""
        if self.subscriber.upgrade_advice is not None:
            return self.subscriber.upgrade_advice
        spec = self.orders.spec
        if self.admission is None or spec is None:
            return None
        grant = self.admission.grant
        if grant.expires_at is not None and self.clock.now() >= grant.expires_at:
            return REFUSALS["expired"]
        return REFUSALS["revoked"] if grant.id in spec.revoked else None

    def ended_reason(self) -> str | None:
        state, reason = self.orders.run_state(self.clock.now())
        return reason if state in ("stopped", "timed_out") else None
