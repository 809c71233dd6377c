"""One read of a run, folded into a ledger: what a coordinator and an observer both begin with."""

import time
from collections import Counter
from typing import TYPE_CHECKING

from loguru import logger

from swarmpulse.schemas.calls import Offer
from swarmpulse.schemas.ledger import Launch
from swarmpulse.schemas.report import Report
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.schemas.status import RunStatus
from swarmpulse.swarm.admission import Door
from swarmpulse.swarm.core.ledger import MAX_LAUNCHES, MAX_PEERS, Ledger
from swarmpulse.swarm.core.orders import Orders
from swarmpulse.swarm.core.progress import fold
from swarmpulse.swarm.core.stock import record_sighting
from swarmpulse.swarm.reader import Reader
from swarmpulse.swarm.stock_reader import StockReader

if TYPE_CHECKING:
    from swarmpulse.swarm.hive.node import Node


class Census:
    def __init__(self, node: "Node", run: Offer, spec: RunSpec | None, ledger: Ledger) -> None:
        self._reader = Reader(node, run.run_id, spec.instance if spec else None)
        self._stock, self._owner, self._ledger = StockReader(node, run.run_id), run.owner, ledger
        self._read_at, self._warned = 0.0, False

    def take(self, previous: RunStatus, orders: Orders) -> tuple[RunStatus, list[Launch]]:
        """The figures now, and the launches that have changed."""
        spec = orders.spec
        door = Door.of(spec, self._owner) if spec and spec.invite_only and self._owner else None
        began, turned_away = time.time(), self._ledger.turned_away
        watching, self._read_at = spec is not None and began - self._read_at < spec.longest_turn, began
        changed: list[Launch | None] = []

        def enter(peer_id: str, report: Report) -> None:
            changed.append(self._ledger.record(peer_id, report, time.time(), watching=watching))

        reading, now = self._reader.read(enter, door), time.time()
        complete = reading.complete
        if door is None:  # stock records carry no pass
            sightings, stock_complete = self._stock.read(self._ledger.stock_ids, reading.rejected, now)
            changed += [record_sighting(self._ledger, sighting, now) for sighting in sightings]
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
        return fold(self._ledger, previous.model_copy(update=facts), orders, now), [each for each in changed if each]
