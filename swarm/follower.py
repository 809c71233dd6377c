"""Keeps a run's spec and decisions current."""

import threading
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from loguru import logger

from swarmpulse.schemas.calls import Offer
from swarmpulse.schemas.decision import Decisions
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.swarm.core.load import load_for
from swarmpulse.swarm.core.orders import Orders
from swarmpulse.swarm.identity import public_key_of
from swarmpulse.swarm.records import Kind, Record, Rejected, key_for, report_keys
from swarmpulse.swarm.worker import Worker

if TYPE_CHECKING:
    from swarmpulse.swarm.hive.node import Node

_NEWS_TIMEOUT = 30.0


def coordinators(run: Offer, spec: RunSpec | None) -> dict[str, str]:
    """The network ID of each key that may sign decisions, the owner's first."""
    if run.owner is None or spec is None:
        return {run.owner: run.owner} if run.owner else {}
    return {run.owner: spec.contact or run.owner} | {standby: standby for standby in spec.standbys}


def keys_of(kind: Kind, run_id: str, signers: Iterable[str]) -> list[bytes]:
    return [key_for(kind, run_id, public_key_of(signer)) for signer in signers]


def order_keys(run: Offer, spec: RunSpec | None) -> list[bytes]:
    signers = list(coordinators(run, spec))
    return keys_of(Kind.SPEC, run.run_id, signers[:1]) + keys_of(Kind.DECISION, run.run_id, signers)


def adopt(node: "Node", run: Offer, spec: RunSpec | None, *, volunteer: bool = False) -> None:
    found = coordinators(run, spec)
    keys = order_keys(run, spec) + keys_of(Kind.SUMMARY, run.run_id, found) + report_keys(run.run_id)
    node.adopt(run, keys, list(found.values()), load_for(spec, volunteer=volunteer))
    if spec is not None and spec.invite_only:
        node.revoke(spec.revoked)


class Follower:
    def __init__(
        self, node: "Node", run: Offer, on_change: Callable[[], None] = lambda: None, *, volunteer: bool = False
    ) -> None:
        self._volunteer = volunteer
        self.orders = Orders()
        self._node, self._run, self._on_change = node, run, on_change
        self._records: dict[bytes, Record] = {}
        self._changed = threading.Condition()
        self._worker = Worker("follower", self._turn)
        self._following: RunSpec | None = None
        adopt(node, run, None, volunteer=volunteer)

    @property
    def coordinators(self) -> dict[str, str]:
        return coordinators(self._run, self.orders.spec)

    def start(self) -> None:
        """Returns with whatever the swarm holds now, so that nobody starts training in a run that has ended."""
        if self._run.owner is not None:
            asked: list[bytes] = []
            while (keys := self._keys()) != asked:  # the spec may name standbys
                self._take(self._node.fetch_control(asked := keys, list(self.coordinators.values())))
            self._follow()
            self._worker.start()

    def wait_for(self, condition: Callable[[Orders], object], timeout: float) -> bool:
        with self._changed:
            return bool(self._changed.wait_for(lambda: condition(self.orders), timeout))

    def close(self) -> None:
        self._worker.close()

    def _keys(self) -> list[bytes]:
        return order_keys(self._run, self.orders.spec)

    def _turn(self) -> float:
        if self._following != self.orders.spec:
            self._follow()
        known = {key: self._records[key].expires_at if key in self._records else 0.0 for key in self._keys()}
        if self._take(self._node.news(known, _NEWS_TIMEOUT)):
            self._on_change()
        return 0

    def _follow(self) -> None:
        adopt(self._node, self._run, self.orders.spec, volunteer=self._volunteer)
        self._node.follow(self._keys(), list(self.coordinators.values()))
        self._following = self.orders.spec

    def _take(self, records: list[Record]) -> bool:
        self._records |= {record.key: record for record in sorted(records, key=lambda each: each.expires_at)}
        orders = self.orders
        for record in sorted(self._records.values(), key=lambda each: each.kind):  # the spec first: it says who decides
            try:
                if record.kind == Kind.SPEC:
                    orders = orders.with_spec(record.parse(RunSpec))
                elif record.key in order_keys(self._run, orders.spec):
                    orders = orders.with_decisions(record.parse(Decisions).standing)
            except Rejected:
                if record in records:
                    kind = record.kind.name.lower()
                    logger.warning("The coordinator sent a {} that we cannot read. Upgrade swarmpulse.", kind)
        with self._changed:
            before, self.orders = self.orders, orders
            self._changed.notify_all()
        return orders != before
