"""Reading a run's reports into a ledger: the first part of each refresh, for coordinators and observers alike."""

import time
from collections import Counter
from typing import TYPE_CHECKING

from loguru import logger

from swarmpulse.schemas.calls import Offer
from swarmpulse.schemas.ledger import Launch
from swarmpulse.schemas.report import Report
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.schemas.status import RunStatus
from swarmpulse.swarm.control.orders import Orders
from swarmpulse.swarm.metrics.ledger import MAX_LAUNCHES, MAX_PEERS, Ledger
from swarmpulse.swarm.metrics.progress import aggregate
from swarmpulse.swarm.metrics.stock import record_sighting
from swarmpulse.swarm.network.reader import Reader
from swarmpulse.swarm.network.stock_reader import StockReader
from swarmpulse.swarm.protocol.admission import AdmissionPolicy

if TYPE_CHECKING:
    from swarmpulse.swarm.dht.node import Node


class Aggregator:
    """Reads a run's new reports into a ledger, and works out the figures."""

    def __init__(self, node: "Node", run: Offer, spec: RunSpec | None, ledger: Ledger) -> None:
        self._reader = Reader(
            node, run.run_id, spec.instance if spec else None, needs_spec=bool(spec and spec.task.coordinator_steps)
        )
        self._node = node
        self._run = run
        self._stock = StockReader(node, run.run_id)
        self._ledger = ledger
        self._read_at = 0.0
        self._warned = False
        self._changed: list[Launch | None] = []  # kept across calls, in case a read fails halfway

    @property
    def sees_another_run(self) -> bool:
        """Whether peers of another run with this ID have lately averaged under it."""
        return self._reader.other_run_averages

    def take(self, previous: RunStatus, orders: Orders) -> tuple[RunStatus, list[Launch]]:
        """Read new reports into the ledger. Returns the run's status, and the launches that have changed."""
        spec = orders.spec
        policy = AdmissionPolicy.of(spec, self._run.owner) if spec and spec.invite_only and self._run.owner else None
        began = time.time()
        turned_away = self._ledger.turned_away
        watching = spec is not None and began - self._read_at < spec.longest_turn
        self._read_at = began

        def enter(peer_id: str, report: Report) -> None:
            self._changed.append(self._ledger.record(peer_id, report, time.time(), watching=watching))

        reading = self._reader.read(enter, policy)
        now = time.time()
        complete = reading.complete
        if policy is None:  # stock records carry no pass
            if self._stock.prefix != (prefix := (spec and spec.namespace) or self._run.run_id):
                self._stock = StockReader(self._node, prefix)
            self._ledger.stock_ids |= self._reader.other_run_stock_ids
            sightings, stock_complete = self._stock.read(self._ledger.stock_ids, reading.rejected, now)
            self._changed += [record_sighting(self._ledger, sighting, now) for sighting in sightings]
            complete &= stock_complete
        reading.rejected["full"] += self._ledger.turned_away - turned_away
        complete &= not self._ledger.overflowed
        if reading.rejected["full"] and not self._warned:
            self._warned = True
            logger.warning(
                "Some reports found no room, so their peers are not counted. A run holds {:,} peers and {:,} starts.",
                MAX_PEERS,
                MAX_LAUNCHES,
            )
        facts = {"complete": complete, "rejected": dict(Counter(previous.rejected) + reading.rejected)}
        status = aggregate(self._ledger, previous.model_copy(update=facts), orders, now)
        changed, self._changed = self._changed, []
        return status, [each for each in changed if each]
