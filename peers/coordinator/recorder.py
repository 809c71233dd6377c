"""What a coordinator's turn leaves behind: history, events, and readings for the sinks."""

import math
import time

from loguru import logger

from swarmpulse.peers.coordinator.database import Database
from swarmpulse.peers.coordinator.journal import Journal
from swarmpulse.peers.sinks.outlet import Outlet, Reading
from swarmpulse.schemas.history import Event, EventKind
from swarmpulse.schemas.status import RunStatus
from swarmpulse.swarm.core.durations import format_duration
from swarmpulse.swarm.core.history import events_between, point_of
from swarmpulse.swarm.core.orders import Orders

STALL_NOTICE = 15 * 60.0


class Recorder:
    def __init__(self, database: Database, outlets: list[Outlet]) -> None:
        self._database, self._journal, self._outlets = database, Journal(database), outlets
        self._recorded_at, self._stalled = -math.inf, False

    def note(self, kind: EventKind, text: str) -> None:
        self._journal.add_events([Event(time=time.time(), kind=kind, text=text)])

    def record(self, before: RunStatus, status: RunStatus, orders: Orders, idle: float) -> None:
        """`idle` is how long the run has made no progress."""
        assert orders.spec is not None
        self._journal.add_events(events_between(before, status))
        point, alert = point_of(status), self._news_of_end(orders) or self._news_of_stall(idle)
        # Turns come faster during a roll call, and go on after the end.
        due = not 0 <= point.time - self._recorded_at < 0.9 * orders.spec.refresh_period
        if orders.stop is not None and not status.active_peers:
            due = point[1:] != point_of(before)[1:]
        if due or alert:
            self._journal.add_points([point])
            self._recorded_at = point.time
            for outlet in self._outlets:
                outlet.offer(Reading(status if alert else status.model_copy(update={"peers": []}), alert))

    def _news_of_end(self, orders: Orders) -> str | None:
        """Once for each term, also across restarts."""
        stop = orders.stop
        if stop is None or not self._outlets or self._database.noted("told_end_of_term") == stop.term:
            return None
        self._database.note("told_end_of_term", stop.term)
        verb = stop.cause if stop.cause in ("stalled", "diverged") else "ended"
        return f"has {verb}: {stop.reason.removeprefix(f'{verb}: ')}"

    def _news_of_stall(self, idle: float) -> str | None:
        was_stalled, self._stalled = self._stalled, idle >= STALL_NOTICE
        if was_stalled or not self._stalled:
            return None
        text = f"has made no progress for {format_duration(idle)}"
        logger.warning("The run {}.", text)
        self.note("stalled", f"the run {text}")
        return text
