"""Watches the owner's own DHT keys, for lost orders that peers hand back and for a duplicate coordinator."""

import math
import random
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING

from loguru import logger

from swarmpulse.peers.coordinator.announcer import Announcer
from swarmpulse.peers.coordinator.recorder import Recorder
from swarmpulse.peers.coordinator.startup.context import RunContext
from swarmpulse.peers.coordinator.startup.own_records import TIME_TO_REDIAL, OwnRecords, own_keys, restore_orders
from swarmpulse.schemas.status import Summary
from swarmpulse.swarm.network.connect import start_visitor_node
from swarmpulse.swarm.protocol.records import Record
from swarmpulse.swarm.runtime.worker import Worker

if TYPE_CHECKING:
    from swarmpulse.swarm.dht.node import Node

_PERIOD = 0.5
_READS_UNTIL_GONE = 12  # duplicates overwrite each other's summary, so a read often finds our own
_CLOSING_TIME = 15.0
_DUPLICATE = (
    "Another coordinator runs with this run's key, probably from a copy of its folder. Peers reach only one of the "
    "two, so the figures here may be wrong. End one of them. For a second coordinator, use --standby."
)


class KeyWatch:
    """Recovers lost orders, and detects a duplicate by its summaries: two nodes with one key cannot dial each other."""

    def __init__(
        self, context: RunContext, announcer: Announcer, recorder: Recorder, on_order: Callable[[], None]
    ) -> None:
        self.has_duplicate = False
        self._context = context
        self._announcer = announcer
        self._recorder = recorder
        self._on_order = on_order
        self._started_at = time.time()
        self._read_at = 0.0
        self._reads_since_duplicate = math.inf
        self._other: Summary | None = None
        self._pending: list[Record] = []
        self._former_address = context.former_address
        self._visitor: Node | None = None
        self._visit = ExitStack()
        self._worker = Worker("key watch", self._turn)
        self._worker.start()

    def close(self) -> None:
        self._worker.close(timeout=_CLOSING_TIME if self._former_address else 0)
        self._visit.close()

    def _turn(self) -> float:
        spec = self._context.spec
        due = time.monotonic() >= self._read_at
        self._pending += self._context.node.overheard(ask_replicas=due)
        if due:
            self._read_at = time.monotonic() + max(1.0, spec.report_period) * random.uniform(1, 2)
            self._reads_since_duplicate += 1
            self._pending += self._visit_former_address()
        if self._worker.closing:
            return 0
        found = OwnRecords.among(self._pending).of_instance(spec.instance)
        if restore_orders(self._context.database, found):
            self._recorder.note("coordinator", "took up orders that the folder had lost")
            self._on_order()
        for record in self._pending:
            self._announcer.supersede(record)
        self._pending = []
        self._look_for_duplicate(found.summaries)
        return _PERIOD

    def _look_for_duplicate(self, summaries: list[Summary]) -> None:
        """Update `has_duplicate`. It takes two summaries of another launch: one may be from our own last start."""
        for summary in summaries:
            if summary.launch != self._announcer.launch and summary.status.updated_at > self._started_at:
                earlier = self._other
                self._other = summary
                if not summary.status.coordinator_alive:
                    self._reads_since_duplicate = math.inf
                elif earlier is not None and summary.status.updated_at > earlier.status.updated_at:
                    self._reads_since_duplicate = 0
        has_duplicate = self._reads_since_duplicate < _READS_UNTIL_GONE
        if has_duplicate != self.has_duplicate:
            self.has_duplicate = has_duplicate
            text = "another coordinator runs with this key" if has_duplicate else "the other coordinator has gone"
            logger.warning(_DUPLICATE if has_duplicate else "The other coordinator with this run's key has gone.")
            self._recorder.note("coordinator", text)

    def _visit_former_address(self) -> list[Record]:
        """Swap records with the original's address, under another key: if all peers are clients, no node is shared."""
        context = self._context
        if self._former_address is None:
            return []
        if not self.has_duplicate and time.time() - self._started_at > TIME_TO_REDIAL + 8 * context.spec.report_period:
            self._former_address = None
            self._visit.close()
            return []
        if self._visitor is None:
            self._visitor = self._visit.enter_context(closing(start_visitor_node(context.invitation)))
            self._visitor.add_seeds([self._former_address])
        records = self._visitor.fetch_control(own_keys(context.identity, context.run.run_id), [])
        for record in self._announcer.records():
            self._visitor.publish(record)
        return records
