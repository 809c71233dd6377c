"""A run's status from any machine: the peers' own reports, completed by the coordinator's signed summary."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

from loguru import logger

from swarmpulse.peers.observer.options import ObserverOptions
from swarmpulse.schemas.calls import Offer
from swarmpulse.schemas.status import RunStatus
from swarmpulse.swarm.metrics.account import CLOCK_TOLERANCE
from swarmpulse.swarm.metrics.bottleneck import with_bottleneck
from swarmpulse.swarm.metrics.ledger import Ledger
from swarmpulse.swarm.metrics.observation import add_history
from swarmpulse.swarm.metrics.progress import with_orders
from swarmpulse.swarm.network.aggregator import Aggregator
from swarmpulse.swarm.network.connect import enter, start_visitor_node
from swarmpulse.swarm.network.discovery import choose, discover, offers_nearby
from swarmpulse.swarm.network.subscriber import Subscriber
from swarmpulse.swarm.runtime.errors import JoinError

if TYPE_CHECKING:
    from swarmpulse.swarm.dht.node import Node


class Observer:
    """Reads a run through a node that takes no part in it."""

    def __init__(self, node: "Node", run: Offer) -> None:
        self._node = node
        self._run = run
        self._subscriber = Subscriber(node, run)
        self._subscriber.start()
        self._aggregator = Aggregator(node, run, self._subscriber.orders.spec, Ledger())
        self._seen = RunStatus(run_id=run.run_id, coordinator_alive=False, updated_at=time.time())

    def status(self) -> RunStatus:
        summaries = self._subscriber.summaries()
        orders = self._subscriber.orders
        if orders.spec is not None and orders.spec.task.coordinator_steps:  # only a coordinator knows the step
            steps = [each.status.model_step or 0 for each in summaries]
            self._seen = self._seen.model_copy(update={"model_step": max(steps, default=None)})
        status = self._seen = self._aggregator.take(self._seen, orders)[0]
        now = status.updated_at
        spec = orders.spec
        if spec is not None and (kept := [each.status for each in summaries]):
            patience = 3 * (spec.report_period + spec.refresh_period) + CLOCK_TOLERANCE
            alive = any(each.coordinator_alive and now - each.updated_at < patience for each in kept)
            newest = max(kept, key=lambda each: each.updated_at)
            status = add_history(status, newest.model_copy(update={"coordinator_alive": alive}), spec.banned)
        return with_bottleneck(with_orders(status, orders, now), spec)

    def sees_run(self) -> bool:
        status = self.status()
        return self._subscriber.orders.spec is not None or bool(status.peers or status.rejected)

    def close(self) -> None:
        self._subscriber.close()


@contextmanager
def observe(options: ObserverOptions) -> Iterator[Observer]:
    with closing(start_visitor_node(options.invitation, use_ipfs=options.use_ipfs)) as node:
        seeds = enter(node, options.initial_peers, options.join_timeout)
        run = discover(node, seeds, options)
        nearby = set() if run.owner else offers_nearby(node, run.run_id)
        if any(each.run_id == run.run_id for each in nearby):  # an observer takes no orders, so hearsay will do
            run = choose(nearby, run.run_id, None, {}, set()) or run
        with closing(Observer(node, run)) as observer:
            if not observer.sees_run():
                others = sorted({each.run_id for each in nearby} - {run.run_id})
                hint = f" Nodes nearby know of: {', '.join(others)}." if others else ""
                raise JoinError(
                    f"No run {run.run_id} is seen in this swarm: no coordinator, no peer. Check --run_id.{hint}"
                )
            if run.owner is None:
                logger.warning(
                    "No coordinator of this run was found, so the totals lack peers that left long ago. If it has one, "
                    "add --coordinator ID, or take --initial_peers from its join line."
                )
            yield observer
