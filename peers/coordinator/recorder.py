"""Recording each refresh of a coordinator: history points, events, and updates for the sinks."""

import math
import time

from loguru import logger

from swarmpulse.peers.coordinator.series_recorder import SeriesRecorder
from swarmpulse.peers.coordinator.store.database import Database
from swarmpulse.peers.coordinator.store.history_store import HistoryStore
from swarmpulse.peers.sinks.worker import SinkUpdate, SinkWorker
from swarmpulse.schemas.durations import format_duration
from swarmpulse.schemas.history import Event, EventKind, Point
from swarmpulse.schemas.status import HeldOut, RunStatus
from swarmpulse.swarm.control.orders import Orders
from swarmpulse.swarm.metrics.alerts import Alerts, Change, Rule
from swarmpulse.swarm.metrics.history import changes_between, events_of, point_of

STALL_NOTICE = 15 * 60.0


class Recorder:
    """Writes each refresh into the run's history, and offers it to the sinks."""

    def __init__(self, database: Database, sinks: list[SinkWorker], rules: list[Rule] | None) -> None:
        """Without `rules`, as for a command that stands in for a moment, the alerts stay as they are."""
        self.models_kept = 0
        self._database = database
        self._history_store = HistoryStore(database)
        self._series = SeriesRecorder(database)
        self._alerts = None if rules is None else Alerts(rules, database.alerts())
        self._alert_changes: list[Change] = []
        self._sinks = sinks
        self._recorded_at = -math.inf
        self._stalled = False

    def note(self, kind: EventKind, text: str) -> None:
        self._history_store.add_events([Event(time=time.time(), kind=kind, text=text)])

    def note_kept(self, step: int) -> None:
        self.models_kept += 1
        self.note("model", f"kept the model of step {step:,}")

    def note_evaluation(self, held_out: HeldOut, closed_at: float) -> None:
        """Record a held-out loss at the step and time of the model that was evaluated, however long that took."""
        with self._database.writing():
            self._database.note_held_out(held_out)
            around = self._history_store.point_before(closed_at) or Point(0, 0, None, None, None, None, 0, 0, None)
            self._history_store.add_points(
                [around._replace(time=closed_at, step=held_out.step, eval_loss=held_out.loss)]
            )

    def with_alerts(self, status: RunStatus) -> RunStatus:
        """`status` with the alerts that are firing. The next `record` announces those that began or ended."""
        if self._alerts is None:
            return status
        self._alert_changes += self._alerts.review(status)
        return status.model_copy(update={"alerts": list(self._alerts.firing)})

    def record(self, before: RunStatus, status: RunStatus, orders: Orders, idle: float) -> None:
        """Store a refresh's events and, if due, a history point. `idle` is the seconds since the last progress."""
        assert orders.spec is not None
        changes = changes_between(before, status)
        self._history_store.add_events(events_of(changes, status.updated_at))
        self._series.record_changes(changes, status.updated_at)
        point = point_of(status)
        news = self._news_of_alerts()
        if message := self._news_of_end(orders) or self._news_of_stall(idle):
            news.append(message)
        # Not every turn gets a point: turns come faster while acknowledgements are due, and go on after the end.
        due = not 0 <= point.time - self._recorded_at < 0.9 * orders.spec.refresh_period
        if orders.stop is not None and not status.active_peers:
            due = (point[1:], status.user_metrics) != (point_of(before)[1:], before.user_metrics)
        if due or news:
            self._history_store.add_points([point._replace(eval_loss=None) if status.held_out else point])
            self._recorded_at = point.time
            self._series.record(status)
            updates = [SinkUpdate(status, each) for each in news] or [
                SinkUpdate(status.model_copy(update={"peers": []}))
            ]
            for sink in self._sinks:
                for update in updates:
                    sink.offer(update)
        self._alert_changes = []

    def _news_of_alerts(self) -> list[str]:
        if self._alerts is None or not self._alert_changes:
            return []
        self._database.note_alerts(self._alerts.firing)
        news = []
        for name, began, detail in self._alert_changes:
            text = f"{name} {'began' if began else 'ended'}: {detail}"
            logger.log("WARNING" if began else "INFO", "The alert {}.", text)
            self.note("alert", text)
            news.append(f"{'has an alert' if began else 'is past the alert'}: {name} ({detail})")
        return news

    def _news_of_end(self, orders: Orders) -> str | None:
        """The sinks' message that the run has ended. It is given once for each term, even across restarts."""
        stop = orders.stop
        if stop is None or not self._sinks or self._database.noted("told_end_of_term") == stop.term:
            return None
        self._database.note("told_end_of_term", stop.term)
        verb = stop.cause if stop.cause in ("stalled", "diverged") else "ended"
        return f"has {verb}: {stop.reason.removeprefix(f'{verb}: ')}"

    def _news_of_stall(self, idle: float) -> str | None:
        was_stalled = self._stalled
        self._stalled = idle >= STALL_NOTICE
        if was_stalled or not self._stalled:
            return None
        text = f"has made no progress for {format_duration(idle)}"
        logger.warning("The run {}.", text)
        self.note("stalled", f"the run {text}")
        return text
