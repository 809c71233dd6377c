"""One read of a run, folded into a ledger: what a coordinator and an observer both begin with."""

import time
from collections import Counter
from typing import TYPE_CHECKING

from swarmpulse.schemas.spec import RunSpec
from swarmpulse.schemas.status import RunStatus
from swarmpulse.swarm.core.ledger import Launch, Ledger
from swarmpulse.swarm.core.progress import fold
from swarmpulse.swarm.core.stock import record_sighting
from swarmpulse.swarm.reader import Reader
from swarmpulse.swarm.stock_reader import StockReader

if TYPE_CHECKING:
    from swarmpulse.swarm.hive.node import Node


class Census:
    def __init__(self, node: "Node", run_id: str, spec: RunSpec | None, ledger: Ledger) -> None:
        self._reader, self._stock = Reader(node, run_id, spec.instance if spec else None), StockReader(node, run_id)
        self._ledger = ledger
        self._usual_gap = 2 * spec.refresh_period + spec.report_period if spec else 0.0
        self._read_at = 0.0

    def take(self, previous: RunStatus) -> tuple[RunStatus, list[Launch]]:
        """The figures now, and the launches that have changed."""
        reading, now = self._reader.read(), time.time()
        watching, self._read_at = now - self._read_at < self._usual_gap, now
        changed = [self._ledger.record(peer, report, now, watching=watching) for peer, report in reading.reports]
        sightings, stock_complete = self._stock.read(self._ledger.stock_ids, reading.rejected, now)
        changed += [record_sighting(self._ledger, sighting, now) for sighting in sightings]
        facts = {
            "complete": reading.complete and stock_complete,
            "rejected": dict(Counter(previous.rejected) + reading.rejected),
        }
        return fold(self._ledger, previous.model_copy(update=facts), now), [each for each in changed if each]
