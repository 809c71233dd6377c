"""A running coordinator. Its turn reads top to bottom: read, fold, decide, publish."""

import threading
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Self

from loguru import logger

from swarmpulse.peers.coordinator.announcer import Announcer
from swarmpulse.peers.coordinator.books import refold
from swarmpulse.peers.coordinator.colleagues import Colleagues
from swarmpulse.peers.coordinator.founding import take_seat
from swarmpulse.peers.coordinator.keeper import Keeper
from swarmpulse.peers.coordinator.options import CoordinatorOptions
from swarmpulse.peers.coordinator.organiser import Organiser
from swarmpulse.peers.coordinator.recorder import Recorder
from swarmpulse.peers.dashboard.host import DashboardHost
from swarmpulse.peers.dashboard.listening import OFF, listen
from swarmpulse.schemas.ledger import Launch
from swarmpulse.schemas.status import RunStatus
from swarmpulse.swarm.census import Census
from swarmpulse.swarm.closing import before_exit
from swarmpulse.swarm.core.eta import Fluctuation
from swarmpulse.swarm.core.load import crowd_for, load_for
from swarmpulse.swarm.core.observation import summarise
from swarmpulse.swarm.core.orders import EXIT_CODES, Orders
from swarmpulse.swarm.core.policy import Policy, decide
from swarmpulse.swarm.core.progress import with_orders
from swarmpulse.swarm.core.rollcall import RollCall
from swarmpulse.swarm.entry import announce, reenter
from swarmpulse.swarm.errors import NodeDown
from swarmpulse.swarm.records import Kind
from swarmpulse.swarm.standings import Standings
from swarmpulse.swarm.upkeep import Upkeep
from swarmpulse.swarm.worker import Worker

_DATABASE_POLL = 0.05  # for orders that `swarmpulse stop` and its kin write
_ROLL_CALL_PERIOD = 0.25


class Coordinator(Organiser):
    """It works in the background. Get one from `swarmpulse.coordinate`, and close it, best with `with`.

    One that is `standing_in` only delivers orders and counts: it decides nothing by itself.
    """

    id: str
    run_id: str
    state_dir: Path
    addresses: list[str]
    join_line: str
    dashboard_url: str | None

    def __init__(self, options: CoordinatorOptions, *, standing_in: bool = False) -> None:
        self._options, self._standing_in, self._policy = options, standing_in, Policy()
        self._finished, self._fluctuation = threading.Event(), Fluctuation()
        self._unsaved: dict[tuple[str, str], Launch] = {}
        self._roll_call: RollCall | None = None
        self._summary_at = -float("inf")
        if options.dashboard not in (None, OFF):
            listen(options.dashboard).close()  # before a run is created, and its time limit starts
        with ExitStack() as stack:
            self._open(stack)
            self.join_line = "" if standing_in else self._tell_how_to_join()
            self.dashboard_url = None if standing_in else self._serve_dashboard(stack)
            self._turns, self._announcements = Worker("refresh", self._turn), Worker("announcer", self._announce)
            stack.callback(self._sign_off)
            for worker in self._turns, self._announcements:
                worker.start()
                stack.callback(worker.close, timeout=15)
            self._stack = stack.pop_all()
        before_exit(self.close)

    def _open(self, stack: ExitStack) -> None:
        self._seat = seat = take_seat(self._options, stack)
        self._folder, self._database, self._node = seat.folder, seat.database, seat.node
        self.id = seat.identity.id
        self.run_id = seat.run.run_id
        self.state_dir = seat.folder.path
        self.addresses = seat.node.addresses()
        self._announcer = Announcer(seat)
        self._announcer.announce_orders()
        if seat.resumed:
            reenter(seat.node, seat.folder, seat.folder.memory.initial_peers)
            self._announcer.repeat_soon()
        self._colleagues = stack.enter_context(closing(Colleagues(seat)))
        self._colleagues.meet(self._spec())
        outlets = self._options.open_outlets(self._spec(), self.state_dir)
        self._recorder = Recorder(seat.database, [stack.enter_context(closing(each)) for each in outlets])
        self._keeper = stack.enter_context(closing(Keeper(seat, self._recorder)))
        self._ledger, orders = seat.database.ledger(), self._orders()
        self._status = with_orders(refold(self._ledger, seat.database.last_status(), orders), orders, time.time())
        self._census = Census(seat.node, seat.run, self._spec(), self._ledger)
        stack.callback(Upkeep(seat.node, seat.folder, self._announcer.repeat_soon).close)
        verb = "Resumed" if seat.resumed else "Started" if seat.owns else "Joined"
        role = "coordinator" if seat.owns else "standby"
        logger.info("{} run {} as {} {}. Its state is in {}.", verb, self.run_id, role, self.id, self.state_dir)
        if not self._standing_in:
            self._recorder.note("coordinator", f"the {role} {verb.lower()} the run")

    def _tell_how_to_join(self) -> str:
        line = announce(self._node, use_ipfs=self._options.use_ipfs)
        self._folder.remember(join_line=line)
        return line

    def _serve_dashboard(self, stack: ExitStack) -> str | None:
        if self._options.dashboard == OFF:
            return None
        self._dashboard = stack.enter_context(closing(DashboardHost(self._options.dashboard, self.state_dir)))
        logger.info("The dashboard is at {}", self._dashboard.url)
        return self._dashboard.url

    def status(self) -> RunStatus:
        """The figures of the last refresh."""
        return self._status

    def wait(self, timeout: float | None = None) -> bool:
        """Whether the run has ended and its peers have left, or have had their time. Waits for up to `timeout`."""
        return self._finished.wait(timeout)

    @property
    def exit_code(self) -> int:
        """0 unless the run stalled or diverged. 124 is for the peers: a coordinator has nothing to requeue."""
        last = self._roll_call.decision if self._roll_call else None
        return EXIT_CODES[last.cause] if last and last.cause != "timeout" else 0

    def close(self) -> None:
        """Go away without ending the run. Peers train on, and a later start resumes."""
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _ordered(self) -> None:
        if self._orders().stop is None:
            self._finished.clear()
        self._announcements.nudge()

    def _turn(self) -> float:
        began, before, spec = time.monotonic(), self._status, self._spec()
        self._colleagues.meet(spec)
        self._note(self._ledger.merge_all(self._colleagues.launches()))
        status, changed = self._census.take(before, self._orders())
        self._note(changed)
        self._follow_size(status)
        in_charge = self._colleagues.may_decide(spec)
        orders = self._apply_policy(status) if in_charge and not self._standing_in else self._orders()
        self._status = self._fluctuation.with_range(with_orders(status, orders, status.updated_at))
        with self._database.writing():
            self._database.save_turn(self._unsaved.values(), self._status)
            self._recorder.record(before, self._status, orders, self._policy.idle)
        self._unsaved.clear()
        if not self._standing_in:
            self._colleagues.note_turn(spec)
        if in_charge:
            self._keeper.review(orders, self._ledger, self._status)
        hurry = self._call_the_roll(orders, before)
        self._publish(wants_weights=in_charge and self._keeper.wants_final(orders))
        pause = min(spec.refresh_period, _ROLL_CALL_PERIOD) if hurry else spec.refresh_period
        pause -= time.monotonic() - began
        if spec.stop_time is not None and spec.stop_time > status.updated_at:
            pause = min(pause, spec.stop_time - time.time())
        return pause

    def _note(self, launches: list[Launch]) -> None:
        self._unsaved |= {(launch.peer_id, launch.report.launch): launch for launch in launches}

    def _follow_size(self, status: RunStatus) -> None:
        with self._database.writing():
            spec = self._spec()
            crowd = crowd_for(status.active_peers, spec.crowd)
            if self._seat.owns and (crowd > spec.crowd or (crowd < spec.crowd and status.complete)):
                spec = spec.model_copy(update={"crowd": crowd})
                self._revise(spec, change := f"{status.active_peers:,} peers report every {spec.period:g} s")
                logger.info("From now on, {}.", change)

    def _apply_policy(self, status: RunStatus) -> Orders:
        with self._database.writing():
            orders = self._orders()
            if verdict := self._policy.review(orders, status, split=self._colleagues.are_split(self._spec())):
                self._database.add_decisions([decide(orders, status, self.id, "stop", *verdict, time.time())])
                self._announcements.nudge()
            return self._orders()

    def _call_the_roll(self, orders: Orders, before: RunStatus) -> bool:
        """Whether answers or goodbyes are still due."""
        decision, now = orders.latest, time.monotonic()
        if decision is None:
            return False
        if self._roll_call is None or self._roll_call.decision != decision:
            who = "Decided" if decision.signer == self.id else f"Coordinator {decision.signer} decided"
            logger.info("{} to {}: {}.", who, decision.deed, decision.reason)
            patience = self._options.ack_timeout + load_for(orders.spec, volunteer=False).spread
            self._roll_call = RollCall(decision, patience, before, now)
        call = self._roll_call
        call.update(self._status)
        if call.closes(now):
            logger.log("WARNING" if call.silent else "INFO", "{}.", call)
        if self._orders().stop is None:
            self._finished.clear()
        elif (
            orders.stop is not None
            and not self._keeper.busy
            and call.peers_are_done(now, patient=self._keeper.wants_final(orders))
        ):
            self._finished.set()
        return not self._finished.is_set() and (orders.stop is not None or not call.closed)

    def _publish(self, *, wants_weights: bool) -> None:
        spec = self._spec()
        if not self._seat.owns and self.id not in spec.standbys:
            return
        if time.monotonic() - self._summary_at >= spec.report_period:
            self._summary_at = time.monotonic()
            self._announcer.announce(Kind.SUMMARY, summarise(self._status, spec.instance))
        self._node.post_standings(Standings(self._seat.identity, self._status, wants_weights=wants_weights))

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
            self._announcer.announce(Kind.SUMMARY, summarise(status, self._spec().instance))
