"""The owner's own records in the swarm. After a restore from a backup, they are newer than its database."""

import time
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from loguru import logger

from swarmpulse.peers.coordinator.store.database import Database
from swarmpulse.schemas.base import Message
from swarmpulse.schemas.decision import Decision, Decisions
from swarmpulse.schemas.spec import PublishedSpec, RunSpec
from swarmpulse.schemas.status import Summary
from swarmpulse.swarm.control.recovery import decisions_to_repeat, made_at, merged_spec
from swarmpulse.swarm.protocol.identity import Identity
from swarmpulse.swarm.protocol.records import Kind, Record, Rejected, key_for
from swarmpulse.swarm.runtime.waiting import wait_until

if TYPE_CHECKING:
    from swarmpulse.swarm.dht.node import Node

MessageT = TypeVar("MessageT", bound=Message)

TIME_TO_REDIAL = 8.0
_TIME_FOR_THE_REST = 0.5


class OwnRecords(NamedTuple):
    """Specs, decisions and summaries that the owner has signed, of any run with this ID."""

    specs: list[RunSpec]
    decisions: list[Decision]
    summaries: list[Summary]

    @classmethod
    def among(cls, records: list[Record]) -> "OwnRecords":
        decisions = [each for found in _parsed(records, Kind.DECISION, Decisions) for each in found.in_force]
        specs = [each.spec for each in _parsed(records, Kind.SPEC, PublishedSpec)]
        return cls(specs, decisions, _parsed(records, Kind.SUMMARY, Summary))

    def of_instance(self, instance: str) -> "OwnRecords":
        return OwnRecords(
            [each for each in self.specs if each.instance == instance],
            [each for each in self.decisions if each.instance == instance],
            [each for each in self.summaries if each.instance == instance],
        )


def own_keys(identity: Identity, run_id: str) -> list[bytes]:
    return [key_for(kind, run_id, identity.public_key) for kind in (Kind.SPEC, Kind.DECISION, Kind.SUMMARY)]


def ask_swarm(node: "Node", patience: float) -> OwnRecords:
    """Collect our records, before publishing replaces them. Clients get `patience` seconds to redial with theirs."""
    records = node.overheard(ask_replicas=True)

    def has_spec() -> bool:
        records.extend(node.overheard(ask_replicas=False))
        return any(record.kind == Kind.SPEC for record in records)

    if patience and wait_until(has_spec, patience):
        time.sleep(_TIME_FOR_THE_REST)
        records.extend(node.overheard(ask_replicas=True))
    return OwnRecords.among(records)


def restore_orders(database: Database, found: OwnRecords) -> bool:
    """Add the specs and decisions in `found` that the database lacks, and return whether there were any."""
    found = found.of_instance(database.spec().instance)
    if not found.specs and not found.decisions:
        return False
    with database.writing():
        before = database.orders()
        now = time.time()
        known = database.decisions()
        lost = [each for each in found.decisions if each not in known]
        times = [each.issued_at for each in lost]
        spec = max(found.specs, key=made_at, default=None)
        # Anybody can replay a revision that is older than the one we have taken up.
        is_news = spec is not None and made_at(spec) > (database.noted("taken_up_until") or 0)
        if spec is not None and is_news and (merged := merged_spec(database.specs(), spec, now)):
            database.add_spec(merged)
            database.note("taken_up_until", made_at(spec))
            times.append(made_at(spec))
        if not times:
            return False
        database.add_decisions(lost)
        database.add_decisions(decisions_to_repeat(before, database.orders(), lost, max(times), now))
    logger.warning(
        "The swarm has orders of this run that its folder lacked, so they are taken up. It is now at revision {}.",
        database.spec().revision,
    )
    return True


def _parsed(records: Iterable[Record], kind: Kind, model: type[MessageT]) -> list[MessageT]:
    messages = []
    for record in records:
        if record.kind == kind:
            with suppress(Rejected):
                messages.append(record.parse(model))
    return messages
