"""Keeps a run's spec and last decision current."""

import threading
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from loguru import logger

from swarmpulse.schemas.calls import Offer
from swarmpulse.schemas.decision import Decision
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.swarm.core.orders import Orders
from swarmpulse.swarm.identity import public_key_of
from swarmpulse.swarm.records import Kind, Record, Rejected, key_for, report_keys
from swarmpulse.swarm.worker import Worker

if TYPE_CHECKING:
    from swarmpulse.swarm.hive.node import Node


def control_keys(run: Offer, kinds: Iterable[Kind] = (Kind.SPEC, Kind.DECISION)) -> list[bytes]:
    return [key_for(kind, run.run_id, public_key_of(run.owner)) for kind in kinds] if run.owner else []


def adopt(node: "Node", run: Offer) -> None:
    node.adopt(run, control_keys(run, (Kind.SPEC, Kind.DECISION, Kind.SUMMARY)) + report_keys(run.run_id))


def updated(orders: Orders, records: Iterable[Record]) -> Orders:
    for record in sorted(records, key=lambda each: each.kind):  # the spec first: decisions refer to it
        try:
            if record.kind == Kind.SPEC:
                orders = orders.with_spec(record.parse(RunSpec))
            elif record.kind == Kind.DECISION:
                orders = orders.with_decision(record.parse(Decision))
        except Rejected:
            logger.warning(
                "The coordinator sent a {} that we cannot read. Upgrade swarmpulse.", record.kind.name.lower()
            )
    return orders


class Follower:
    def __init__(self, node: "Node", run: Offer, on_change: Callable[[], None] = lambda: None) -> None:
        self.orders = Orders()
        self._node, self._owner, self._on_change = node, run.owner, on_change
        self._keys = control_keys(run)
        self._records: dict[bytes, Record] = {}
        self._changed = threading.Condition()
        self._worker = Worker("follower", self._turn)
        adopt(node, run)

    def start(self) -> None:
        """Returns with whatever the swarm holds now, so that nobody starts training in a run that has ended."""
        if self._owner is not None:
            self._take(self._node.fetch_control(self._keys, [self._owner]))
            self._follow()
            self._worker.start()

    def wait_for(self, condition: Callable[[Orders], object], timeout: float) -> bool:
        with self._changed:
            return bool(self._changed.wait_for(lambda: condition(self.orders), timeout))

    def close(self) -> None:
        self._worker.close()

    def _turn(self) -> float:
        known = {key: self._records[key].expires_at if key in self._records else 0.0 for key in self._keys}
        if self._take(self._node.news(known, timeout=30)):
            self._on_change()
            self._follow()
        return 0

    def _follow(self) -> None:
        assert self._owner is not None
        self._node.follow(self._keys, (self.orders.spec.contact if self.orders.spec else None) or self._owner)

    def _take(self, records: list[Record]) -> bool:
        self._records |= {record.key: record for record in sorted(records, key=lambda each: each.expires_at)}
        with self._changed:
            before, self.orders = self.orders, updated(self.orders, self._records.values())
            self._changed.notify_all()
        return self.orders != before
