"""A running coordinator. Its turn reads top to bottom: read, fold, decide, publish."""

import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from loguru import logger

from swarmpulse.peers.coordinator.announcer import Announcer
from swarmpulse.peers.coordinator.books import last_status
from swarmpulse.peers.coordinator.founding import open_run, store_spec
from swarmpulse.peers.coordinator.options import CoordinatorOptions
from swarmpulse.peers.coordinator.organiser import order
from swarmpulse.schemas.calls import Offer
from swarmpulse.schemas.status import RunStatus
from swarmpulse.swarm.census import Census
from swarmpulse.swarm.closing import before_exit, quietly_closing
from swarmpulse.swarm.core.ledger import Launch
from swarmpulse.swarm.core.observation import summarise
from swarmpulse.swarm.core.orders import EXIT_CODES, Orders
from swarmpulse.swarm.core.policy import Policy, decide
from swarmpulse.swarm.core.progress import with_orders
from swarmpulse.swarm.core.rollcall import RollCall
from swarmpulse.swarm.entry import announce, enter, reenter, start_fixed_node
from swarmpulse.swarm.errors import NodeDown
from swarmpulse.swarm.follower import adopt
from swarmpulse.swarm.records import Kind
from swarmpulse.swarm.standings import Standings
from swarmpulse.swarm.upkeep import Upkeep
from swarmpulse.swarm.worker import Worker

_DATABASE_POLL = 0.05  # for decisions that `swarmpulse stop` writes
_ROLL_CALL_PERIOD = 0.25


class Coordinator:
    """It works in the background. Get one from `swarmpulse.coordinate`, and close it, best with `with`."""

    def __init__(self, options: CoordinatorOptions, *, standing_in: bool = False) -> None:
        self._options, self._policy = options, Policy()
        self._finished = threading.Event()
        self._unsaved: dict[tuple[str, str], Launch] = {}
        self._roll_call: RollCall | None = None
        self._summary_at = -float("inf")
        with ExitStack() as stack:
            self._open(stack)
            self.join_line: str = "" if standing_in else announce(self._node, use_ipfs=options.use_ipfs)
            self._turns, self._announcements = Worker("refresh", self._turn), Worker("announcer", self._announce)
            stack.callback(self._sign_off)
            for worker in self._turns, self._announcements:
                worker.start()
                stack.callback(worker.close, timeout=15)
            self._stack = stack.pop_all()
        before_exit(self.close)

    def _open(self, stack: ExitStack) -> None:
        options = self._options
        self._folder, self._database, draft = open_run(options, stack)
        self._identity = identity = self._folder.identity(options.identity_path)
        self._node, seeds = start_fixed_node(self._folder, options)
        stack.enter_context(quietly_closing(self._node, "the DHT node"))
        resumed = self._database.orders().spec is not None
        if seeds and not resumed:
            enter(self._node, seeds, options.join_timeout)
        self._folder.remember(initial_peers=seeds)  # only now: a mistyped one must not stick
        contact = None if self._node.id == identity.id else self._node.id
        self._spec = store_spec(self._database, draft.model_copy(update={"contact": contact}))
        self.id: str = identity.id
        self.run_id: str = self._spec.run_id
        self.state_dir: Path = self._folder.path
        self.addresses: list[str] = self._node.addresses()
        self._folder.remember(owners={self.run_id: self.id})
        ledger, self._status = last_status(self._database, self._database.orders())
        self._census = Census(self._node, self.run_id, self._spec, ledger)
        self._announcer = Announcer(self._node, identity, self.run_id, self._database)
        adopt(self._node, Offer(run_id=self.run_id, owner=self.id))
        self._announcer.announce_orders()
        if resumed:
            reenter(self._node, self._folder, seeds)
            self._announcer.repeat_soon()
        stack.callback(Upkeep(self._node, self._folder, self._announcer.repeat_soon).close)
        verb = "Resumed" if resumed else "Started"
        logger.info("{} run {} as coordinator {}. Its state is in {}.", verb, self.run_id, self.id, self.state_dir)

    def status(self) -> RunStatus:
        """The figures of the last refresh."""
        return self._status

    def stop(self, reason: str = "stopped by the organiser", *, now: bool = False) -> None:
        """End the run for good. Peers that average weights first reach an agreed step, unless `now`."""
        order(self._database, self.id, self._status, "stop", reason, at_once=now)
        self._announcements.nudge()

    def wait(self, timeout: float | None = None) -> bool:
        """Whether the run has ended and its peers have left, or have had their time. Waits for up to `timeout`."""
        return self._finished.wait(timeout)

    @property
    def exit_code(self) -> int:
        """0 unless the run stalled or diverged. 124 is for the peers: a coordinator has nothing to requeue."""
        stop = self._roll_call.decision if self._roll_call else None
        return EXIT_CODES[stop.cause] if stop and stop.cause != "timeout" else 0

    def close(self) -> None:
        """Go away without ending the run. Peers train on, and a later start resumes."""
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _turn(self) -> float:
        began, before = time.monotonic(), self._status
        status, changed = self._census.take(before)
        self._unsaved |= {(launch.peer_id, launch.report.launch): launch for launch in changed}
        orders = self._decide(status)
        self._status = with_orders(status, orders, status.updated_at)
        self._database.save_turn(self._unsaved.values(), self._status)
        self._unsaved.clear()
        hurry = self._call_the_roll(orders, before)
        self._publish_summary()
        self._node.post_standings(Standings(self._identity, self._status))
        pause = min(self._spec.refresh_period, _ROLL_CALL_PERIOD) if hurry else self._spec.refresh_period
        pause -= time.monotonic() - began
        if orders.stop is None and self._spec.stop_time is not None:
            pause = min(pause, self._spec.stop_time - time.time())
        return pause

    def _decide(self, status: RunStatus) -> Orders:
        orders = self._database.orders()
        if (verdict := self._policy.review(orders, status)) is None:
            return orders
        orders = self._database.add_decision(
            self.id, lambda latest: None if latest.stop else decide(latest, status, "stop", *verdict, time.time())
        )
        self._announcements.nudge()
        return orders

    def _call_the_roll(self, orders: Orders, before: RunStatus) -> bool:
        """Whether answers or goodbyes are still due."""
        decision, now = orders.decision, time.monotonic()
        if decision is None:
            return False
        if self._roll_call is None or self._roll_call.decision != decision:
            logger.info("Decided to {}: {}.", decision.action, decision.reason)
            self._roll_call = RollCall(decision, self._options.ack_timeout, before, now)
        self._roll_call.update(self._status)
        if self._roll_call.closes(now):
            logger.log("WARNING" if self._roll_call.silent else "INFO", "{}.", self._roll_call)
        if self._roll_call_is_over():
            self._finished.set()
        return not self._finished.is_set() and (orders.stop is not None or not self._roll_call.closed)

    def _roll_call_is_over(self) -> bool:
        call = self._roll_call
        return call is not None and call.decision.action == "stop" and call.peers_are_done(time.monotonic())

    def _publish_summary(self) -> None:
        if time.monotonic() - self._summary_at >= self._spec.report_period:
            self._summary_at = time.monotonic()
            self._announcer.announce(Kind.SUMMARY, summarise(self._status, self._spec.instance))

    def _announce(self) -> float:
        if self._announcer.announce_orders():
            self._turns.nudge()
        return _DATABASE_POLL

    def _sign_off(self) -> None:
        """Leave the last word with the nodes that stay, for observers and for peers that come too late."""
        with suppress(NodeDown):
            self._announcer.repeat_soon()
            self._announcer.announce_orders()
            status = self._status.model_copy(update={"coordinator_alive": False})
            self._announcer.announce(Kind.SUMMARY, summarise(status, self._spec.instance))
