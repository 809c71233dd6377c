"""Signs the spec and the decisions in force, as the database has them, and keeps them in the DHT."""

import secrets
import time
from contextlib import suppress

from swarmpulse.peers.coordinator.startup.context import RunContext
from swarmpulse.peers.coordinator.startup.own_records import OwnRecords
from swarmpulse.schemas.base import Message
from swarmpulse.schemas.decision import Decisions
from swarmpulse.schemas.spec import PublishedSpec
from swarmpulse.schemas.status import RunStatus
from swarmpulse.swarm.metrics.observation import summarise
from swarmpulse.swarm.network.subscriber import adopt
from swarmpulse.swarm.protocol.records import MAX_LIFETIME, Kind, Record, encode, sign

_REPEAT_PERIOD = 30.0  # replicas come and go, and hivemind re-replicates nothing
_DAY = 86400.0


class Announcer:
    """Publishes a coordinator's signed records, and repeats them so that they outlast their replicas."""

    def __init__(self, context: RunContext) -> None:
        self.launch = secrets.token_hex(8)
        self._context = context
        self._signed_record: dict[Kind, tuple[Message, Record]] = {}
        self._repeat_at = 0.0
        self._edition = 0

    def announce_orders(self) -> bool:
        """Publish new orders at once, and unchanged ones now and then. Returns whether any were new.

        Each coordinator vouches for the others' decisions too, so a stop outlasts the standby that took it.
        """
        context = self._context
        edition = context.database.edition()
        repeat = time.monotonic() >= self._repeat_at
        if edition == self._edition and not repeat:
            return False
        orders = context.database.orders()
        assert orders.spec is not None
        adopt(context.node, context.run, orders.spec)
        if context.owns:
            context.node.name_operators(orders.spec.operators)
            self.announce(Kind.SPEC, PublishedSpec.of(orders.spec), repeat)
        if orders.in_force and (context.owns or context.identity.id in orders.spec.standbys):
            self.announce(Kind.DECISION, Decisions(in_force=list(orders.in_force.values())), repeat)
        if repeat:
            self._repeat_at = time.monotonic() + _REPEAT_PERIOD
        if edition == self._edition:
            return False
        context.database.note("announced", edition)
        self._edition = edition
        with suppress(OSError):  # the remembered edition only speeds up recovery from a restore
            context.folder.remember(edition=edition)
        return True

    def announce(self, kind: Kind, message: Message, repeat: bool = False) -> None:
        """Publish `message` if it is new, or on `repeat`. A repeat sends the same bytes, so it wakes no listener."""
        context = self._context
        expiry = time.time() + MAX_LIFETIME[kind] - _DAY
        old_message, record = self._signed_record.get(kind, (None, None))
        if record is None or message != old_message or abs(expiry - record.expires_at) >= _DAY:
            record = sign(
                context.identity, kind, context.run.run_id, encode(message), context.database.later_expiry(expiry)
            )
        elif not repeat:
            return
        context.node.publish(record)
        self._signed_record[kind] = message, record

    def announce_summary(self, status: RunStatus) -> None:
        self.announce(Kind.SUMMARY, summarise(status, self._context.spec.instance, self.launch))

    def records(self) -> list[Record]:
        return [record for _, record in list(self._signed_record.values())]

    def supersede(self, found: Record) -> None:
        """Sign our orders anew if `found`, from a copy of this coordinator, is outdated but expires after ours."""
        message, ours = self._signed_record.get(found.kind, (None, None))
        if ours is None or found.expires_at <= ours.expires_at:
            return
        theirs = OwnRecords.among([found]).of_instance(self._context.spec.instance)
        if isinstance(message, PublishedSpec):
            is_outdated = any(each.revision < message.spec.revision for each in theirs.specs)
        else:
            in_force = message.in_force if isinstance(message, Decisions) else []
            is_outdated = bool(theirs.decisions) and not set(in_force) <= set(theirs.decisions)
        if is_outdated:
            self._context.database.later_expiry(found.expires_at)
            self._signed_record.pop(found.kind, None)
            self.repeat_soon()

    def repeat_soon(self) -> None:
        self._repeat_at = 0.0
