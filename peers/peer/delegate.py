"""The part of a peer that deals with the swarm. Under several ranks, only rank 0 has one."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from loguru import logger

from swarmpulse.peers.guards.guard import RUN_PAUSED
from swarmpulse.peers.guards.tally import MAX_SKIPPED_BATCHES, Tally
from swarmpulse.peers.peer.credit import Credit
from swarmpulse.peers.peer.membership import Membership
from swarmpulse.peers.peer.options import PeerOptions
from swarmpulse.peers.peer.reporter import Reporter
from swarmpulse.schemas.report import PeerState, Report
from swarmpulse.schemas.task import Task
from swarmpulse.swarm.closing import quietly_closing
from swarmpulse.swarm.core.orders import Halt, Orders
from swarmpulse.swarm.publisher import Publisher
from swarmpulse.swarm.worker import Worker

if TYPE_CHECKING:
    from swarmpulse.swarm.hive.optimizer import SwarmOptimizer

_SENTRY_PERIOD = 0.2


class Delegate:
    """Everything that it opens goes on `stack`."""

    def __init__(
        self, options: PeerOptions, reporter: Reporter, tally: Tally, stack: ExitStack, need_spec: bool
    ) -> None:
        self._reporter, self._tally, self._stack = reporter, tally, stack
        self.state: PeerState = "syncing"
        self.optimizer: SwarmOptimizer | None = None
        self._publisher: Publisher | None = None
        self.member = member = Membership(options, stack, self.report_now, need_spec)
        self.already_ended = member.ended_reason()
        self.join_line: str | None = None
        self.credit: Credit | None = None
        if self.already_ended is None:
            if options.stock_records or options.dht is not None:
                reporter.stock_id = member.node.stock_signer.id
            self.join_line = member.announce()
            self._publisher = Publisher(
                member.node, member.identity, member.run.run_id, self._compose, stock_too=options.stock_records
            )
            # A volunteer watches this log. An engineer's belongs to the training.
            self.credit = Credit(member, log_period=10.0 if need_spec else 600.0)
            stack.callback(self._print_receipt)
            stack.enter_context(quietly_closing(self._publisher, "the publisher")).start()
            stack.callback(self.credit.close)

    @property
    def orders(self) -> Orders:
        return self.member.follower.orders

    @property
    def _rests_alone(self) -> bool:
        return self._reporter.pause_reason not in (None, RUN_PAUSED)

    def review(self) -> Halt | None:
        optimizer = self.optimizer
        if optimizer is not None and optimizer.skipped_in_a_row >= MAX_SKIPPED_BATCHES:
            return Halt("diverged", f"{MAX_SKIPPED_BATCHES} gradients in a row were not finite")
        node, now = self.member.node, self.member.clock.now()
        if optimizer is not None and not node.alive and not node.can_revive:
            return Halt("disconnected", "the DHT that this peer was given has died, so averaging cannot go on")
        if optimizer is not None and self._rests_alone:
            halt = self.orders.halt(now, None)  # resting alone, it cannot reach an agreed step, and nobody waits for it
            return halt and replace(halt, shared=False)
        return self.orders.halt(now, optimizer.completed_step if optimizer else None)

    def become(self, state: PeerState) -> None:
        """Also acknowledges the last decision, which the new state has taken into account."""
        if self.optimizer is not None:  # at every step: the sentry may have rested it for a pause that is over already
            self.optimizer.rest(alone=self._rests_alone) if state == "paused" else self.optimizer.wake()
        if state != self.state:
            self.state = state
            self.report_now()
        self._acknowledge()

    def start_averaging(
        self, find_cause: Callable[[], Halt | None], must_pause: Callable[[], object], **options: Any
    ) -> "SwarmOptimizer":
        from swarmpulse.swarm.hive.optimizer import SwarmOptimizer

        node, spec = self.member.node, self.orders.spec
        self._reporter.averaging, self._reporter.stock_id = True, node.stock_signer.id
        self.report_now()  # before our progress record appears, so that we are not taken for a stock trainer
        optimizer = SwarmOptimizer(node, self.member.run.run_id, spec.task if spec else Task(), self._jump, **options)
        self.optimizer = self._stack.enter_context(quietly_closing(optimizer, "the optimizer"))

        def stand_sentry() -> float:
            """An averaging round can hold the training thread for minutes, so causes are also watched from here."""
            if halt := find_cause():
                optimizer.give_up(at_once=not halt.shared or self.orders.time_to_settle(self.member.clock.now()) <= 0)
            elif reason := must_pause():
                optimizer.rest(alone=reason != RUN_PAUSED)
            else:
                optimizer.end_pointless_waits()
            if self.orders.stop is not None:
                self._acknowledge()
            return _SENTRY_PERIOD

        sentry = Worker("sentry", stand_sentry)
        sentry.start()
        self._stack.callback(sentry.close)
        return optimizer

    def wind_up(self, halt: Halt) -> None:
        self._reporter.ending = halt.ending
        self.become("stopping")
        optimizer, spec = self.optimizer, self.orders.spec
        if optimizer is None or spec is None or not halt.shared:
            return
        from swarmpulse.swarm.hive.settling import settle

        optimizer.give_up(at_once=False)
        # A straggler's last step may wait out two rounds.
        if not settle(
            optimizer, min(3 * optimizer.averaging_timeout, self.orders.time_to_settle(self.member.clock.now()))
        ):
            logger.warning("Not every peer confirmed the final weights in time, so theirs may differ from ours.")
        self._jump()
        if halt.ending == "target":  # we may have seen it before the coordinator did
            self.member.follower.wait_for(lambda orders: orders.stop, 2 * spec.refresh_period + 1)
        self._acknowledge()

    def report_now(self) -> None:
        if self._publisher is not None:
            self._publisher.nudge()

    def _print_receipt(self) -> None:
        assert self.credit is not None and self._publisher is not None
        delivered = self._publisher.delivered
        logger.log("INFO" if delivered else "WARNING", self.credit.receipt(self._tally.state.samples_total, delivered))

    def _acknowledge(self) -> None:
        decision = self.orders.decision
        if decision is not None and decision.number > self._reporter.obeyed:
            self._reporter.obeyed = decision.number
            logger.info("The coordinator says {}: {}.", decision.action, decision.reason)
            self.report_now()

    def _jump(self) -> None:
        if self.optimizer is not None:
            with self._tally.current() as meter:
                meter.jump_to(self.optimizer.local_epoch)

    def _compose(self, periodic: bool) -> Report:
        downloading = self.state == "training" and self.optimizer is not None and self.optimizer.downloading
        return self._reporter.compose(
            "syncing" if downloading else self.state, self.orders.spec, periodic, self.member.clock.now()
        )
