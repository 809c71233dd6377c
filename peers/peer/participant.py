"""The part of a peer that deals with the swarm. Under several ranks, only rank 0 has one."""

import random
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace

from loguru import logger

from swarmpulse.peers.loop.controller import LoopController
from swarmpulse.peers.loop.link import Instructions, LoopState
from swarmpulse.peers.loop.vitals import Vitals
from swarmpulse.peers.peer.connect import announce_peer, join_run
from swarmpulse.peers.peer.options import PeerOptions
from swarmpulse.peers.peer.pause_switch import OWN_PAUSE, PauseSwitch
from swarmpulse.peers.peer.reporter import Reporter, SyncFacts
from swarmpulse.peers.peer.round_watchdog import RoundWatchdog
from swarmpulse.peers.peer.shared_model import SharedModel
from swarmpulse.peers.peer.standing_poller import StandingPoller
from swarmpulse.peers.peer.usage import UsageMeter
from swarmpulse.schemas.report import RUN_PAUSED, PeerState, Report
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.schemas.task import Task
from swarmpulse.schemas.work import causes_in_words
from swarmpulse.swarm.control.load import load_for
from swarmpulse.swarm.control.orders import Halt, Orders
from swarmpulse.swarm.metrics.meter import MAX_SKIPPED_BATCHES
from swarmpulse.swarm.network.publisher import Publisher
from swarmpulse.swarm.protocol.identity import Identity
from swarmpulse.swarm.protocol.volunteers import vouch_for
from swarmpulse.swarm.runtime.closing import quietly_closing
from swarmpulse.swarm.runtime.waiting import wait_until
from swarmpulse.swarm.sync.weight_sync import SyncStatus, WeightSync


class Participant:
    """Joins a run, publishes the loop's reports, and turns the run's orders into instructions for its controller.

    All that it opens goes on `stack`. A `volunteer` is `swarmpulse peer`: it trains the run's task, and logs more.
    """

    def __init__(
        self, options: PeerOptions, controller: LoopController, reporter: Reporter, stack: ExitStack, volunteer: bool
    ) -> None:
        self._controller = controller
        self.activities = controller.activities
        self._reporter = reporter
        self._stack = stack
        self._loop = LoopState()
        self._acknowledged: Orders | None = None
        self._publisher: Publisher | None = None
        self._model: SharedModel | None = None
        self._sync: WeightSync | None = None
        self.poller: StandingPoller | None = None
        self.join_line: str | None = None

        person = options.volunteer_key and Identity.load_or_create(options.volunteer_key)
        self.member = member = join_run(options, stack, self.report_now, need_spec=volunteer)
        self._switch = stack.enter_context(closing(PauseSwitch(member.folder.path)))
        self.vitals = stack.enter_context(closing(Vitals()))
        self.vitals.start()
        reporter.usage = UsageMeter(self.activities, self.vitals)
        reporter.traffic = member.node.traffic if volunteer else member.node.record_traffic
        reporter.connection = member.node.connection
        reporter.volunteer = vouch_for(person, member.identity.id) if person else None
        reporter.admission = member.admission
        reporter.started_at = member.clock.now()
        reporter.saved = self.orders.checkpoint_number  # skip requests from before we had anything to save
        self.already_ended = member.ended_reason()
        if self.already_ended is not None:
            return
        if options.stock_records or options.dht is not None:
            reporter.stock_id = member.node.stock_signer.id
        self.join_line = announce_peer(member, use_ipfs=options.use_ipfs)
        self._publisher = Publisher(
            member.node, member.identity, member.run.run_id, self._compose, stock_too=options.stock_records
        )
        self.poller = StandingPoller(member, log_period=10.0 if volunteer else 600.0)
        stack.callback(self._print_receipt)
        stack.enter_context(quietly_closing(self._publisher, "the publisher")).start()
        stack.callback(self._note_left)
        stack.callback(self.poller.close)

    @property
    def orders(self) -> Orders:
        return self.member.orders

    @property
    def state(self) -> PeerState:
        return self._loop.state

    def claim_stock_records(self) -> None:
        """Report our stock ID before hivemind's optimizer writes under it, or we would count as a stock trainer too."""
        self._reporter.stock_id = self.member.node.stock_signer.id
        self.report_now()

    def attach(self, model: SharedModel, sync: WeightSync) -> ExitStack:
        """Have `sync` supply the step from now on. Closing the returned stack closes `sync` and settles its work."""
        attached = self._stack.enter_context(ExitStack())
        account = self._reporter.account = model.driver.account
        attached.callback(lambda: account.drop(account.work.held, "ended" if self._has_run_ended() else "left"))
        attached.enter_context(quietly_closing(sync, "the optimizer"))
        self._model = model
        self._sync = sync
        self._reporter.traffic = self.member.node.traffic
        attached.callback(RoundWatchdog(self._controller, self.member, sync, self._acknowledge).close)
        return attached

    def detach(self) -> None:
        self._sync = self._model = None

    def instructions(self) -> Instructions:
        orders = self.orders
        status = self._sync.status() if self._sync else None
        request = orders.checkpoint_number
        own_hold = OWN_PAUSE if self._switch.is_paused else status.hold if status else None
        return Instructions(
            halt=self._find_halt(orders, status),
            hold=RUN_PAUSED if orders.paused else own_hold,
            checkpoint_request=request if request > self._reporter.saved else 0,
            time_waited=self._model.driver.time_waited if self._model else 0.0,
        )

    def update(self, loop: LoopState) -> None:
        """Apply the loop's state to the sync and the reports, and acknowledge the decision that it has acted on."""
        if self._sync is not None and loop.state == "paused":
            self._sync.pause(alone=loop.hold != RUN_PAUSED)
        elif self._sync is not None:  # at every step, as the watchdog may have acted on a pause that is now over
            self._sync.resume()
        news = loop.state != self._loop.state or loop.checkpoint_saved > self._reporter.saved
        self._loop = loop
        self._reporter.pause_reason = loop.hold
        self._reporter.saved = max(self._reporter.saved, loop.checkpoint_saved)
        if news:
            self.report_now()
        self._acknowledge()

    def wind_up(self, cut_short: Callable[[], bool]) -> None:
        if self._sync is None or self._model is None:
            return
        self.report_now()
        with self.activities.during("waiting"):
            before = self._sync.status().step
            self._sync.wind_up(cut_short)
        self.note_jump()
        spec = self.orders.spec
        computed = self._model.driver.account.computed
        if (before, self._sync.status().step) == (0, 1) and spec and computed < spec.task.target_batch_size:
            logger.warning("All {:,} samples have made a single step. {}", computed, _advice(spec))

    def failure_of_work(self, *, was_untrained: bool) -> Halt | None:
        """A failure, if a loop that ended by itself delivered no samples, or ended before the first step."""
        if self._model is None or not (account := self._model.driver.account).computed:
            return None
        spec = self.orders.spec
        remedy = _advice(spec)
        if not account.work.delivered:
            reason = f"none of its {account.computed:,} samples went into a step"
            if account.work.dropped:
                remedy = f"Dropped: {causes_in_words(account.work.dropped)}."
            elif spec is not None and spec.task.coordinator_steps:
                remedy = "Check that the coordinator is up."
        elif was_untrained and self._model.optimizer.local_epoch:
            reason = "its loop ended before the first step, so a model that it has saved by now is untrained"
        else:
            return None
        logger.bind(lasting=True).error("This peer has failed: {}. {}", reason, remedy)
        return Halt("failed", reason)

    def finish(self, halt: Halt) -> None:
        self._reporter.ending = halt.ending
        self._reporter.failure = halt.failure
        self.update(self._loop._replace(state="stopping"))
        spec = self.orders.spec
        if self._sync is None or spec is None or not halt.shared:
            return
        self._sync.interrupt(at_once=False)
        if not self._sync.finalize(self.orders.time_for_final_sync(self.member.clock.now())):
            logger.warning("Not every peer confirmed the final weights in time, so theirs may differ from ours.")
        self.note_jump()
        self.report_now()
        if halt.ending in ("target", "organiser"):  # we may have reached the last step before the coordinator saw it
            self.member.subscriber.wait_for(lambda orders: orders.stop, 2 * spec.refresh_period + 1)
        self._acknowledge()

    def leave(self, halt: Halt | None, cut_short: Callable[[], bool]) -> None:
        self._reporter.ending = halt.ending if halt else "finished"
        self._reporter.failure = halt.failure if halt else None
        if self._sync is not None and (halt is None or (halt.allows_saving and halt.ending != "failed")):
            self.update(self._loop._replace(state="stopping"))
            self._sync.hand_over(halt, cut_short)
        if halt is not None and halt.shared:  # when a large run ends, its goodbyes must not all arrive at once
            turn = random.uniform(0, load_for(self.orders.spec, volunteer=True).spread)
            wait_until(cut_short, min(turn, self.orders.time_for_final_sync(self.member.clock.now())))
        self._loop = self._loop._replace(state="stopping")

    def note_jump(self) -> None:
        """Tell the meter that the step has changed by a download, which says nothing about speed."""
        if self._sync is not None:
            with self._controller.tally.current() as meter:
                meter.jump_to(self._sync.status().step)

    def report_now(self) -> None:
        if self._publisher is not None:
            self._publisher.spread = load_for(self.orders.spec, volunteer=True).spread
            self._publisher.nudge()

    def _find_halt(self, orders: Orders, status: SyncStatus | None) -> Halt | None:
        if self._model is not None and self._model.driver.skipped_in_a_row >= MAX_SKIPPED_BATCHES:
            return Halt("diverged", f"{MAX_SKIPPED_BATCHES} gradients in a row were not finite")
        if status is not None and status.failure is not None:
            return status.failure
        node = self.member.node
        now = self.member.clock.now()
        if status is not None and not node.can_revive and not node.alive:
            return Halt("disconnected", "the DHT that this peer was given has died, so averaging cannot go on")
        if reason := self.member.shut_out():
            return Halt("shut_out", reason)
        if status is None:
            return orders.halt(now, self._controller.tally.state.step, shared=False)
        if self._loop.hold not in (None, RUN_PAUSED):  # paused alone: we reach no agreed step, and nobody waits
            halt = orders.halt(now, None, shared=False)
            return halt and replace(halt, shared=not status.ends_with_others)
        return orders.halt(now, status.step, shared=True)

    def _has_run_ended(self) -> bool:
        return self._controller.halt is not None and self._controller.halt.shared

    def _note_left(self) -> None:
        """Enter the state "left", only after the optimizer has closed: a coordinator may end on that report."""
        self._loop = self._loop._replace(state="left")

    def _print_receipt(self) -> None:
        assert self.poller is not None and self._publisher is not None
        delivered = self._publisher.delivered
        samples = self._controller.tally.state.samples_total
        work = self._reporter.account.work if self._reporter.account else None
        logger.bind(lasting=True).log("INFO" if delivered else "WARNING", self.poller.receipt(samples, delivered, work))

    def _acknowledge(self) -> None:
        if (orders := self.orders) is self._acknowledged:
            return
        self._acknowledged = orders
        reporter = self._reporter
        decision = orders.latest
        if decision is not None and (decision.mark, orders.last_number) != (reporter.follows, reporter.obeyed):
            reporter.follows = decision.mark
            reporter.obeyed = orders.last_number
            logger.info("The coordinator says {}: {}.", decision.deed, decision.reason)
            self.report_now()

    def preview(self) -> Report:
        """What a report would say now, without sending one. Any thread may ask."""
        return self._compose(periodic=False, sent=False)

    def _compose(self, periodic: bool, *, sent: bool = True) -> Report:
        sync = self._sync
        model = self._model
        facts = SyncFacts(sync.status(), sync.describe(), model.driver.busy_share) if sync and model else None
        return self._reporter.compose(self.state, self.orders.spec, facts, periodic, self.member.clock.now(), sent=sent)


def _advice(spec: RunSpec | None) -> str:
    size = (spec.task if spec else Task()).target_batch_size
    return f"A step takes {size:,} samples: give the coordinator a smaller task.target_batch_size, or train for longer."
