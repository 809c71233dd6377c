"""The part of a peer that deals with the swarm. Under several ranks, only rank 0 has one."""

import math
import random
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from loguru import logger

from swarmpulse.peers.guards.tally import MAX_SKIPPED_BATCHES, Tally
from swarmpulse.peers.peer.credit import Credit
from swarmpulse.peers.peer.membership import Membership
from swarmpulse.peers.peer.options import PeerOptions
from swarmpulse.peers.peer.reporter import Reporter
from swarmpulse.schemas.report import RUN_PAUSED, Averaging, PeerState, Report
from swarmpulse.schemas.task import Task
from swarmpulse.swarm.closing import quietly_closing
from swarmpulse.swarm.core.load import load_for
from swarmpulse.swarm.core.orders import Halt, Orders
from swarmpulse.swarm.errors import NodeDown
from swarmpulse.swarm.publisher import Publisher
from swarmpulse.swarm.worker import Worker

if TYPE_CHECKING:
    from swarmpulse.swarm.hive.optimizer import SwarmOptimizer

_SENTRY_PERIOD = 0.2
_HANDOVER_POLL, _LONGEST_HANDOVER = 0.5, 600.0


class Delegate:
    """Everything that it opens goes on `stack`."""

    def __init__(
        self, options: PeerOptions, reporter: Reporter, tally: Tally, stack: ExitStack, need_spec: bool
    ) -> None:
        self._reporter, self._tally, self._stack = reporter, tally, stack
        self.state: PeerState = "syncing"
        self.optimizer: SwarmOptimizer | None = None
        self._publisher: Publisher | None = None
        self._averaging: Averaging | None = None
        self._acknowledged: Orders | None = None
        self.member = member = Membership(options, stack, self.report_now, need_spec)
        reporter.admission, reporter.started_at = member.admission, member.clock.now()
        reporter.saved = self.orders.checkpoint_number  # asked for before we had anything to save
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
        if reason := self.member.shut_out():
            return Halt("shut_out", reason)
        if optimizer is None:
            return self.orders.halt(now, self._tally.state.step, shared=False)
        if self._rests_alone:  # it cannot reach an agreed step, and nobody waits for it
            halt = self.orders.halt(now, None, shared=False)
            return halt and replace(halt, shared=False)
        return self.orders.halt(now, optimizer.completed_step, shared=True)

    def note_saved(self, request: int) -> None:
        if request > self._reporter.saved:
            self._reporter.saved = request
            self.report_now()

    def become(self, state: PeerState) -> None:
        """Also acknowledges the last decision, which the new state has taken into account."""
        if self.optimizer is not None:  # at every step: the sentry may have rested it for a pause that is over already
            self.optimizer.rest(alone=self._rests_alone) if state == "paused" else self.optimizer.wake()
        if state != self.state:
            self.state = state
            self.report_now()
        self._acknowledge()

    def start_averaging(
        self,
        find_cause: Callable[[], Halt | None],
        must_pause: Callable[[], object],
        names: Mapping[Any, str],
        of_task: bool,
        **options: Any,
    ) -> "SwarmOptimizer":
        from swarmpulse.swarm.hive.optimizer import SwarmOptimizer

        node, spec = self.member.node, self.orders.spec
        self._reporter.stock_id = node.stock_signer.id
        self.report_now()  # before our progress record appears, so that we are not taken for a stock trainer
        optimizer = SwarmOptimizer(node, self.member.run.run_id, spec.task if spec else Task(), self._jump, **options)
        self.optimizer = self._stack.enter_context(quietly_closing(optimizer, "the optimizer"))
        node.post_layout(layout := optimizer.layout(names, of_task=of_task))
        self._averaging = Averaging(contact=None if node.client_mode else node.id, parameters=layout.parameters)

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
        if spec.checkpoint_every is not None and self._averaging is not None:
            self._averaging = self._averaging.model_copy(update={"final": optimizer.final_fingerprint()})
            self.report_now()
        if halt.ending in ("target", "organiser"):  # we may have got there before the coordinator saw it
            self.member.follower.wait_for(lambda orders: orders.stop, 2 * spec.refresh_period + 1)
        self._acknowledge()

    def hand_over_weights(self, cut_short: Callable[[], object]) -> None:
        """Stay until the coordinator has the final weights: those who could send them are all about to leave."""
        mine, spec, clock = self._averaging, self.orders.spec, self.member.clock
        if mine is None or mine.final is None or mine.contact is None or spec is None or self.credit is None:
            return
        give_up, told = min(clock.now() + _LONGEST_HANDOVER, spec.deadline or math.inf), False
        with suppress(NodeDown):
            while not cut_short() and clock.now() < give_up and (answer := self.credit.ask()) and answer.wants_weights:
                if not told:
                    logger.info("Waiting for the coordinator to download the final weights. Ctrl-C skips that.")
                    told = True
                time.sleep(_HANDOVER_POLL)

    def await_turn_to_leave(self, cut_short: Callable[[], object]) -> None:
        """When a large run ends, its goodbyes must not all arrive at once."""
        wait = random.uniform(0, load_for(self.orders.spec, volunteer=True).spread)
        until = time.monotonic() + min(wait, self.orders.time_to_settle(self.member.clock.now()))
        while time.monotonic() < until and not cut_short():
            time.sleep(_SENTRY_PERIOD)

    def report_now(self) -> None:
        if self._publisher is not None:
            self._publisher.spread = load_for(self.orders.spec, volunteer=True).spread
            self._publisher.nudge()

    def _print_receipt(self) -> None:
        assert self.credit is not None and self._publisher is not None
        delivered = self._publisher.delivered
        logger.log("INFO" if delivered else "WARNING", self.credit.receipt(self._tally.state.samples_total, delivered))

    def _acknowledge(self) -> None:
        if (orders := self.orders) is self._acknowledged:
            return
        self._acknowledged = orders
        if (decision := orders.latest) is not None and orders.last_number > self._reporter.obeyed:
            self._reporter.obeyed = orders.last_number
            logger.info("The coordinator says {}: {}.", decision.deed, decision.reason)
            self.report_now()

    def _jump(self) -> None:
        if self.optimizer is not None:
            with self._tally.current() as meter:
                meter.jump_to(self.optimizer.local_epoch)

    def _compose(self, periodic: bool) -> Report:
        state, averaging = self.state, self._averaging
        if averaging is not None and (optimizer := self.optimizer) is not None:
            state = "syncing" if state == "training" and optimizer.downloading else state
            health = {name: getattr(optimizer, name) for name in ("failed_rounds", "failing", "sketches")}
            averaging = averaging.model_copy(update=health)
        return self._reporter.compose(state, self.orders.spec, averaging, periodic, self.member.clock.now())
