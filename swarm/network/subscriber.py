"""Keeps a run's spec and decisions current."""

import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from loguru import logger

from swarmpulse.schemas.calls import Offer
from swarmpulse.schemas.decision import Decisions
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.schemas.status import Summary
from swarmpulse.swarm.control.load import load_for
from swarmpulse.swarm.control.orders import Orders
from swarmpulse.swarm.protocol.identity import peer_id_of, public_key_of
from swarmpulse.swarm.protocol.records import Kind, Record, Rejected, key_for, report_keys
from swarmpulse.swarm.protocol.specs import MissingFeatures, open_spec
from swarmpulse.swarm.runtime.worker import Worker

if TYPE_CHECKING:
    from swarmpulse.swarm.dht.node import Node

_NEWS_TIMEOUT = 30.0


def coordinators(run: Offer, spec: RunSpec | None) -> dict[str, str]:
    """Maps each key that may sign decisions to its node's peer ID, the owner's first."""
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
    node.adopt(
        run,
        keys,
        list(found.values()),
        load_for(spec, volunteer=volunteer),
        spec_needed=bool(spec and spec.task.coordinator_steps),
    )
    if spec is not None and spec.invite_only:
        node.revoke(spec.revoked)


class Subscriber:
    """Follows a run's signed spec and decisions in the background. Any thread may read `orders`."""

    def __init__(
        self, node: "Node", run: Offer, on_change: Callable[[], None] = lambda: None, *, volunteer: bool = False
    ) -> None:
        self._volunteer = volunteer
        self.orders = Orders()
        self.upgrade_advice: str | None = None
        """What to tell the user, once the run needs a feature that this release lacks."""
        self._node = node
        self._run = run
        self._on_change = on_change
        self._records: dict[bytes, Record] = {}
        self._lost: dict[bytes, Record] = {}
        self._notified_of = self.orders
        self._changed = threading.Condition()
        self._worker = Worker("subscriber", self._turn)
        self._following: RunSpec | None = None
        adopt(node, run, None, volunteer=volunteer)

    @property
    def coordinators(self) -> dict[str, str]:
        return coordinators(self._run, self.orders.spec)

    @property
    def signed_spec(self) -> Record | None:
        return next((record for record in self._records.values() if record.kind == Kind.SPEC), None)

    def start(self) -> None:
        """Fetch the current orders before returning, so that nobody trains in an ended run. Then follow them."""
        if self._run.owner is not None:
            asked: list[bytes] = []
            while (keys := self._keys()) != asked:  # the spec may name standbys
                self._take(self._node.fetch_control(asked := keys, list(self.coordinators.values())))
            self._follow()
            self._notified_of = self.orders
            self._worker.start()

    def wait_for(self, condition: Callable[[Orders], object], timeout: float) -> bool:
        with self._changed:
            return bool(self._changed.wait_for(lambda: condition(self.orders), timeout))

    def summaries(self) -> list[Summary]:
        """The coordinators' last summaries of this run. The replicas keep them while the coordinators are down."""
        spec, found = self.orders.spec, []
        keys = keys_of(Kind.SUMMARY, self._run.run_id, self.coordinators)
        for record in self._node.fetch_control(keys, list(self.coordinators.values())) if spec and keys else ():
            with suppress(Rejected):
                found.append(record.parse(Summary))
        return [each for each in found if spec and each.instance == spec.instance]

    def close(self) -> None:
        self._worker.close()

    def _keys(self) -> list[bytes]:
        return order_keys(self._run, self.orders.spec)

    def _turn(self) -> float:
        if self._following != self.orders.spec:
            self._follow()
        known = {key: self._records[key].expires_at if key in self._records else 0.0 for key in self._keys()}
        if self.orders == self._notified_of:
            self._take(self._node.news(known, _NEWS_TIMEOUT))
        if (orders := self.orders) != self._notified_of:
            self._on_change()
            self._notified_of = orders
        self._lost = {key: old for key, old in self._lost.items() if self._loses_orders(self._records[key], old)}
        if self._lost:
            self._node.resend(list(self._lost.values()))
        return 0

    def _loses_orders(self, new: Record, old: Record) -> bool:
        """Whether the owner's `new` record lacks orders that `old` had, as after a restore from a backup."""
        spec = self.orders.spec
        with suppress(Rejected):
            if spec is not None and new.kind == Kind.SPEC:
                now, before = open_spec(new), open_spec(old)
                return now.instance == before.instance and now.revision <= before.revision and now != before
            if spec is not None and peer_id_of(new.signer) == self._run.owner:
                published = Orders(spec).with_decisions(new.parse(Decisions).in_force)
                merged = published.with_decisions(old.parse(Decisions).in_force)
                return bool(published.in_force) and merged.in_force != published.in_force
        return False

    def _follow(self) -> None:
        adopt(self._node, self._run, self.orders.spec, volunteer=self._volunteer)
        self._node.follow(self._keys(), list(self.coordinators.values()))
        self._following = self.orders.spec

    def _take(self, records: list[Record]) -> None:
        for record in records:
            if (old := self._records.get(record.key)) is not None and self._loses_orders(record, old):
                self._lost.setdefault(record.key, old)
        self._records = self._records | {
            record.key: record for record in sorted(records, key=lambda each: each.expires_at)
        }
        orders = self.orders
        for record in sorted(self._records.values(), key=lambda each: each.kind):  # the spec first: it says who decides
            try:
                if record.kind == Kind.SPEC:
                    orders = orders.with_spec(open_spec(record))
                elif record.key in order_keys(self._run, orders.spec):
                    orders = orders.with_decisions(record.parse(Decisions).in_force)
            except Rejected as error:
                if isinstance(error, MissingFeatures):
                    self.upgrade_advice = error.advice
                if record in records:
                    kind = record.kind.name.lower()
                    logger.warning("The coordinator sent a {} that we cannot read. Upgrade swarmpulse.", kind)
        with self._changed:
            self.orders = orders
            self._changed.notify_all()
