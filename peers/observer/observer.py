"""A run's status from any machine: the peers' own reports, completed by the coordinator's signed summary."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import TYPE_CHECKING

from swarmpulse.peers.observer.options import ObserverOptions
from swarmpulse.schemas.calls import Offer
from swarmpulse.schemas.status import RunStatus, Summary
from swarmpulse.swarm.census import Census
from swarmpulse.swarm.core.account import CLOCK_TOLERANCE
from swarmpulse.swarm.core.ledger import Ledger
from swarmpulse.swarm.core.observation import add_history
from swarmpulse.swarm.core.progress import with_orders
from swarmpulse.swarm.discovery import discover
from swarmpulse.swarm.entry import enter, start_visitor_node
from swarmpulse.swarm.follower import Follower, keys_of
from swarmpulse.swarm.records import Kind, Rejected

if TYPE_CHECKING:
    from swarmpulse.swarm.hive.node import Node


class Observer:
    def __init__(self, node: "Node", run: Offer) -> None:
        self._node, self._run = node, run
        self._follower = Follower(node, run)
        self._follower.start()
        self._census = Census(node, run, self._follower.orders.spec, Ledger())
        self._seen = RunStatus(run_id=run.run_id, coordinator_alive=False, updated_at=time.time())

    def status(self) -> RunStatus:
        summaries, orders = self._summaries(), self._follower.orders
        status = self._seen = self._census.take(self._seen, orders)[0]
        now, spec = status.updated_at, orders.spec
        if spec is not None and (kept := [each.status for each in summaries if each.instance == spec.instance]):
            patience = 3 * (spec.report_period + spec.refresh_period) + CLOCK_TOLERANCE
            alive = any(each.coordinator_alive and now - each.updated_at < patience for each in kept)
            newest = max(kept, key=lambda each: each.updated_at)
            status = add_history(status, newest, spec.banned).model_copy(update={"coordinator_alive": alive})
        return with_orders(status, orders, now)

    def close(self) -> None:
        self._follower.close()

    def _summaries(self) -> list[Summary]:
        coordinators, summaries = self._follower.coordinators, []
        keys = keys_of(Kind.SUMMARY, self._run.run_id, coordinators)
        for record in self._node.fetch_control(keys, list(coordinators.values())) if keys else ():
            with suppress(Rejected):
                summaries.append(record.parse(Summary))
        return summaries


@contextmanager
def observe(options: ObserverOptions) -> Iterator[Observer]:
    with closing(start_visitor_node(options.invitation, use_ipfs=options.use_ipfs)) as node:
        seeds = enter(node, options.initial_peers, options.join_timeout)
        run = discover(node, seeds, options)
        with closing(Observer(node, run)) as observer:
            yield observer
