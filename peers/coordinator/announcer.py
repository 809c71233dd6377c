"""Signs the spec and the standing decisions in the database, and keeps them in the DHT."""

import time

from swarmpulse.peers.coordinator.founding import Seat
from swarmpulse.schemas.base import Message
from swarmpulse.schemas.decision import Decisions
from swarmpulse.swarm.follower import adopt
from swarmpulse.swarm.records import MAX_LIFETIME, Kind, Record, encode, seal

_REPEAT_PERIOD = 30.0  # replicas come and go, and hivemind re-replicates nothing
_DAY = 86400.0


class Announcer:
    def __init__(self, seat: Seat) -> None:
        self._seat = seat
        self._sealed: dict[Kind, tuple[Message, Record]] = {}
        self._repeat_at, self._edition = 0.0, 0

    def announce_orders(self) -> bool:
        """Publish what is new, and now and then the rest. Returns whether anything was new.

        Each coordinator vouches for the others' decisions too, so a stop outlasts the standby that took it.
        """
        seat = self._seat
        edition, repeat = seat.database.edition(), time.monotonic() >= self._repeat_at
        if edition == self._edition and not repeat:
            return False
        orders = seat.database.orders()
        assert orders.spec is not None
        adopt(seat.node, seat.run, orders.spec)
        if seat.owns:
            self.announce(Kind.SPEC, orders.spec, repeat)
        if orders.standing and (seat.owns or seat.identity.id in orders.spec.standbys):
            self.announce(Kind.DECISION, Decisions(standing=list(orders.standing.values())), repeat)
        if repeat:
            self._repeat_at = time.monotonic() + _REPEAT_PERIOD
        if edition == self._edition:
            return False
        seat.database.note("announced", edition)
        self._edition = edition
        return True

    def announce(self, kind: Kind, message: Message, repeat: bool = False) -> None:
        """A repeat sends the same bytes, so it wakes nobody who has them."""
        seat, expiry = self._seat, time.time() + MAX_LIFETIME[kind] - _DAY
        old_message, record = self._sealed.get(kind, (None, None))
        if record is None or message != old_message or abs(expiry - record.expires_at) >= _DAY:
            record = seal(seat.identity, kind, seat.run.run_id, encode(message), seat.database.later_expiry(expiry))
        elif not repeat:
            return
        seat.node.publish(record)
        self._sealed[kind] = message, record

    def repeat_soon(self) -> None:
        self._repeat_at = 0.0
