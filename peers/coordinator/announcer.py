"""Signs the spec and the last decision in the database, and keeps them in the DHT."""

import time
from typing import TYPE_CHECKING

from swarmpulse.peers.coordinator.database import Database
from swarmpulse.schemas.base import Message
from swarmpulse.swarm.identity import Identity
from swarmpulse.swarm.records import MAX_LIFETIME, Kind, Record, encode, seal

if TYPE_CHECKING:
    from swarmpulse.swarm.hive.node import Node

_REPEAT_PERIOD = 30.0  # replicas come and go, and hivemind re-replicates nothing
_DAY = 86400.0


class Announcer:
    def __init__(self, node: "Node", identity: Identity, run_id: str, database: Database) -> None:
        self._node, self._identity, self._run_id, self._database = node, identity, run_id, database
        self._sealed: dict[Kind, tuple[Message, Record]] = {}
        self._repeat_at = 0.0

    def announce_orders(self) -> bool:
        """Publish what is new, and now and then the rest. Returns whether there was a new decision."""
        orders, repeat = self._database.orders(), time.monotonic() >= self._repeat_at
        if repeat:
            self._repeat_at = time.monotonic() + _REPEAT_PERIOD
        assert orders.spec is not None
        self.announce(Kind.SPEC, orders.spec, repeat)
        if orders.decision is None or not self.announce(Kind.DECISION, orders.decision, repeat):
            return False
        self._database.mark_announced(orders.decision)
        return True

    def announce(self, kind: Kind, message: Message, repeat: bool = False) -> bool:
        """Whether it was signed anew. A repeat sends the same bytes, so it wakes nobody who has them."""
        expiry = time.time() + MAX_LIFETIME[kind] - _DAY
        old_message, record = self._sealed.get(kind, (None, None))
        if record is not None and message == old_message and expiry - record.expires_at < _DAY:
            if repeat:
                self._node.publish(record)
            return False
        record = seal(self._identity, kind, self._run_id, encode(message), self._database.later_expiry(expiry))
        self._node.publish(record)
        self._sealed[kind] = message, record
        return True

    def repeat_soon(self) -> None:
        self._repeat_at = 0.0
