"""A coordinator's main loop. Each turn reads reports, folds them into a status, decides, and publishes."""

import math
import threading
import time
from contextlib import ExitStack, closing, suppress

from loguru import logger

from swarmpulse.peers.coordinator.announcer import Announcer
from swarmpulse.peers.coordinator.hub_uploads import HubUploads
from swarmpulse.peers.coordinator.key_watch import KeyWatch
from swarmpulse.peers.coordinator.options import CoordinatorOptions
from swarmpulse.peers.coordinator.recorder import Recorder
from swarmpulse.peers.coordinator.replication import Replication
from swarmpulse.peers.coordinator.startup.context import RunContext
from swarmpulse.peers.coordinator.store.run_store import refold
from swarmpulse.peers.coordinator.store.step_record import StepRecord
from swarmpulse.peers.coordinator.task_services import TaskServices
from swarmpulse.schemas.ledger import Launch
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.schemas.status import RunStatus
from swarmpulse.swarm.control.ack_tracker import AckTracker
from swarmpulse.swarm.control.load import crowd_for, load_for
from swarmpulse.swarm.control.orders import EXIT_CODES, Orders
from swarmpulse.swarm.control.policy import Policy, decide
from swarmpulse.swarm.control.target_loss import TargetLoss
from swarmpulse.swarm.methods import method_of
from swarmpulse.swarm.metrics.bottleneck import with_bottleneck
from swarmpulse.swarm.metrics.forecast import Forecast
from swarmpulse.swarm.metrics.progress import with_orders
from swarmpulse.swarm.network.aggregator import Aggregator
from swarmpulse.swarm.network.supervisor import Supervisor
from swarmpulse.swarm.protocol.standings import ModelFacts, Standings
from swarmpulse.swarm.runtime.errors import NodeDown
from swarmpulse.swarm.runtime.garbage import collecting_rarely
from swarmpulse.swarm.runtime.worker import Worker
from swarmpulse.swarm.sync.model_keeper import KeeperContext, ModelKeeper

_DATABASE_POLL = 0.05  # for orders that `swarmpulse stop` and its kin write
_ACK_PERIOD = 0.25
_CLOSING_TIME = 15.0
_STATES = {"running": "goes on", "paused": "is still paused", "stopped": "has ended", "timed_out": "has ended"}


class RefreshLoop:
    """The refresh thread, which owns the ledger and the policy. Others read `status`, which is replaced, not mutated.

    A second thread publishes orders, so that none waits for a turn. Everything that it opens goes on `stack`.
    """

    def __init__(
        self, context: RunContext, options: CoordinatorOptions, stack: ExitStack, *, deliver_only: bool
    ) -> None:
        self.finished = threading.Event()
        self._context = context
        self._database = database = context.database
        self._deliver_only = deliver_only
        self._ack_timeout = options.ack_timeout
        self._profiles = database.loss_profiles()
        self._policy = Policy(TargetLoss(self._profiles))
        self._held_back = False
        self._forecast = Forecast()
        self._unsaved: dict[tuple[str, str], Launch] = {}
        self._acks: AckTracker | None = None
        self._summary_at = -math.inf
        self._turns = Worker("refresh", self._turn)
        self._announcements = Worker("announcer", self._announce)

        database.raise_format()
        self._announcer = Announcer(context)
        self._announcer.announce_orders()
        self._replication = stack.enter_context(closing(Replication(context)))
        self._replication.start_copying(context.spec)
        sinks = options.open_sinks(context.spec, context.folder.path)
        sinks = [stack.enter_context(closing(each)) for each in sinks]
        self.recorder = Recorder(database, sinks, None if deliver_only else options.alert)
        self._keeper = stack.enter_context(closing(self._open_keeper(options)))
        repo = None if deliver_only else options.repo
        self._uploads = stack.enter_context(closing(HubUploads(context.folder.path, repo)))
        self._ledger = database.ledger()
        self.status = with_orders(refold(self._ledger, database), database.orders(), time.time())
        self._aggregator = Aggregator(context.node, context.run, context.spec, self._ledger)
        stack.callback(Supervisor(context.node, context.folder, self._announcer.repeat_soon).close)
        self._key_watch: KeyWatch | None = None
        if context.owns:
            self._key_watch = KeyWatch(context, self._announcer, self.recorder, self.note_order)
            stack.callback(self._key_watch.close)
        self._log_start()

    def start(self, stack: ExitStack) -> None:
        stack.callback(self._sign_off)
        for worker in self._turns, self._announcements:
            worker.start()
            stack.callback(worker.close, timeout=_CLOSING_TIME)

    def note_order(self) -> None:
        """Signal, from any thread, that the database has a new order to publish."""
        if self._database.orders().stop is None:
            self.finished.clear()
        self._announcements.nudge()

    @property
    def exit_code(self) -> int:
        last = self._acks.decision if self._acks else None
        return EXIT_CODES[last.cause] if last and last.cause != "timeout" else 0

    def _open_keeper(self, options: CoordinatorOptions) -> ModelKeeper:
        context = self._context
        keeper_context = KeeperContext(
            folder=context.folder,
            database=context.database,
            step_log=StepRecord(context.database),
            timeline=self.recorder,
            task_work=TaskServices(context, options),
            identity=context.identity,
            node=context.node,
            run=context.run,
            invitation=context.invitation,
            resumed=context.resumed,
            deliver_only=self._deliver_only,
            check_share=options.check_share,
            refresh_now=self._turns.nudge,
        )
        return method_of(context.spec.task).open_keeper(keeper_context)

    def _log_start(self) -> None:
        context = self._context
        verb = "Took up" if context.resumed else "Started" if context.owns else "Joined"
        role = "coordinator" if context.owns else "standby"
        run_id = context.run.run_id
        folder = context.folder.path
        logger.info("{} run {} as {} {}. Its state is in {}.", verb, run_id, role, context.identity.id, folder)
        if not self._deliver_only:
            state = _STATES[self.status.state]
            deed = f"started again, and the run {state}" if context.resumed else f"{verb.lower()} the run"
            self.recorder.note("coordinator", f"the {role} {deed}")

    @collecting_rarely()  # or the garbage collector would rescan the whole ledger as new reports replace old
    def _turn(self) -> float:
        began = time.monotonic()
        before = self.status
        spec = self._context.spec
        status = self._read(before)
        self._revise_crowd(status)
        self._keep_apart()
        in_charge = self._replication.may_decide(spec)
        orders = self._apply_policy(status) if in_charge and not self._deliver_only else self._database.orders()
        status = with_orders(self._forecast.add_to(status, orders), orders, status.updated_at)
        status = self.status = with_bottleneck(self.recorder.with_alerts(status), orders.spec)
        with self._database.writing():
            self._database.save_turn(self._unsaved.values(), status)
            self.recorder.record(before, status, orders, self._policy.idle)
        self._unsaved.clear()
        if not self._deliver_only:
            self._replication.note_turn(spec)
        model = self._keeper.review(orders, self._ledger, status, in_charge=in_charge)
        is_ending = orders.stop is not None and self._keeper.is_busy(orders)
        if not is_ending:  # so that the last upload has the last evaluation
            self._uploads.review(self.recorder.models_kept, has_ended=orders.stop is not None)
        hurry = self._track_acks(orders, before, must_stay=is_ending or self._uploads.is_busy)
        self._publish(model)

        pause = min(spec.refresh_period, _ACK_PERIOD) if hurry else spec.refresh_period
        pause -= time.monotonic() - began
        if spec.stop_time is not None and spec.stop_time > status.updated_at:
            pause = min(pause, spec.stop_time - time.time())
        return pause

    def _read(self, before: RunStatus) -> RunStatus:
        self._replication.start_copying(self._context.spec)
        self._mark_unsaved(self._ledger.merge_all(self._replication.launches()))
        status, changed = self._aggregator.take(self._keeper.before_fold(before), self._database.orders())
        self._mark_unsaved(changed)
        duplicate = self._key_watch is not None and self._key_watch.has_duplicate
        return self._keeper.after_fold(status).model_copy(update={"duplicate_coordinator": duplicate})

    def _mark_unsaved(self, launches: list[Launch]) -> None:
        self._unsaved |= {(launch.peer_id, launch.report.launch): launch for launch in launches}

    def _revise_crowd(self, status: RunStatus) -> None:
        with self._database.writing():
            spec = self._context.spec
            crowd = crowd_for(status.active_peers, spec.crowd)
            if self._context.owns and (crowd > spec.crowd or (crowd < spec.crowd and status.complete)):
                spec = spec.model_copy(update={"crowd": crowd})
                change = f"{status.active_peers:,} peers report every {spec.period:g} s"
                self._database.revise(spec, change)
                logger.info("From now on, {}.", change)

    def _keep_apart(self) -> None:
        spec = self._context.spec
        if (
            self._context.owns
            and self._aggregator.sees_another_run
            and not spec.apart
            and not spec.task.coordinator_steps
        ):
            with self._database.writing():
                spec = self._context.spec.model_copy(update={"apart": True})
                self._database.revise(spec, "set apart from another run with this ID")
            logger.warning(
                "Peers of another run named {} train in this swarm, so ours now average apart from them. Stock "
                "trainers need the run_id {}. A run with a new --run_id spares them that.",
                spec.run_id,
                spec.namespace,
            )

    def _apply_policy(self, status: RunStatus) -> Orders:
        with self._database.writing():
            orders = self._database.orders()
            if verdict := self._policy.review(orders, status, split=self._replication.are_split(self._context.spec)):
                signer = self._context.identity.id
                self._database.add_decisions([decide(orders, status, signer, "stop", *verdict, time.time())])
                self._announcements.nudge()
            self._note_loss(self._context.spec)
            return self._database.orders()

    def _note_loss(self, spec: RunSpec) -> None:
        loss = self._policy.loss
        if loss.profiles is not self._profiles:
            self._database.note_loss_profiles(loss.profiles)
            self._profiles = loss.profiles
        if not self._held_back and loss.is_held_back(spec):
            self._held_back = True
            logger.info(
                "The loss is at its target only because peers with a higher one are away. With them it would be "
                "{:.4g}, so the run goes on.",
                loss.smoothed,
            )

    def _track_acks(self, orders: Orders, before: RunStatus, *, must_stay: bool) -> bool:
        """Track the latest decision's acknowledgements, and set `finished`. Returns whether peers are still awaited."""
        decision = orders.latest
        now = time.monotonic()
        if decision is None:
            return False
        if self._acks is None or self._acks.decision != decision:
            ours = decision.signer == self._context.identity.id
            who = "Decided" if ours else f"Coordinator {decision.signer} decided"
            logger.info("{} to {}: {}.", who, decision.deed, decision.reason)
            patience = self._ack_timeout + load_for(orders.spec, volunteer=False).spread
            self._acks = AckTracker(decision, patience, before, now)
        acks = self._acks
        acks.update(self.status, orders)
        if acks.closes(now):
            logger.log("WARNING" if acks.silent else "INFO", "{}.", acks)
        if self._database.orders().stop is None:
            self.finished.clear()
        elif (
            orders.stop is not None
            and not must_stay
            and acks.peers_are_done(now, patient=self._keeper.needs_peers(orders))
        ):
            self.finished.set()
        return not self.finished.is_set() and (orders.stop is not None or not acks.closed)

    def _publish(self, model: ModelFacts) -> None:
        context = self._context
        spec = context.spec
        if not context.owns and context.identity.id not in spec.standbys:
            return
        if time.monotonic() - self._summary_at >= spec.report_period:
            self._summary_at = time.monotonic()
            self._announcer.announce_summary(self.status)
        context.node.post_standings(Standings(context.identity, self.status, model))

    def _announce(self) -> float:
        if self._announcer.announce_orders():
            self._turns.nudge()
        return _DATABASE_POLL

    def _sign_off(self) -> None:
        """Publish the orders and a last summary to the nodes that stay, for observers and for latecomers."""
        with suppress(NodeDown):
            self._announcer.repeat_soon()
            self._announcer.announce_orders()
            status = self.status.model_copy(update={"coordinator_alive": False})
            self._announcer.announce_summary(status)
