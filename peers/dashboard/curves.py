"""The response of /api/history: the curves, outages and marked events in a time range of a run."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from swarmpulse.peers.coordinator.store.database import Database
from swarmpulse.peers.coordinator.store.history_store import HistoryStore
from swarmpulse.peers.coordinator.store.series_store import SeriesStore
from swarmpulse.peers.dashboard.queries import HistoryQuery
from swarmpulse.schemas.history import Event, MetricPoint, PeerPoint, Point
from swarmpulse.swarm.metrics.history import thin

_MAX_MARKS = 200
_MARKED_REVISIONS = {"banned": "ban", "unbanned": "unban", "tuned": "tune", "rolled": "rollback", "revoked": "revoke"}


class Curves:
    """Builds /api/history responses. Curves and outages are cached until the history has a new point."""

    def __init__(self, database: Database, events: Callable[[], list[Event]]) -> None:
        self._database = database
        self._history = HistoryStore(database)
        self._series = SeriesStore(database)
        self._events = events
        self._thinned = lru_cache(maxsize=16)(self._thin)
        self._outages = lru_cache(maxsize=1)(lambda last_time: self._history.outages())

    def answer(self, query: HistoryQuery) -> dict[str, Any]:
        last_time = self._history.last_time()
        start, end = self._time_range(query, last_time or 0.0)
        first = self._history.point_after(0.0)
        return self._thinned(query.peer, query.spans, start, end, last_time) | {
            "first_time": first and first.time,
            "last_time": last_time,
            "outages": [each for each in self._outages(last_time) if each.end > start and each.start < end],
            "marks": self._marks(start, end),
            "decisions": [each.model_dump() for each in self._history.decisions()[-_MAX_MARKS:]],
            "longest_turn": self._database.spec().longest_turn,
        }

    def _time_range(self, query: HistoryQuery, last_time: float) -> tuple[float, float]:
        if query.first_step is not None or query.last_step is not None:
            return self._history.times_of_steps(
                query.first_step or 0, 1e19 if query.last_step is None else query.last_step
            )
        return max(query.start, last_time - query.last if query.last else 0.0), query.end

    def _thin(self, peer: str | None, spans: int, start: float, end: float, last_time: float | None) -> dict[str, Any]:
        if peer is not None:
            own = self._series.peer_points(peer, start, end)
            return _columns(thin(own, spans, PeerPoint._fields[2:]), PeerPoint._fields)
        points = thin(self._history.points(start, end), spans)
        if end < (last_time or 0):  # zoomed in: add a point on each side, so that the line reaches both edges
            around = [self._history.point_before(start), *points, self._history.point_after(end)]
            points = list(dict.fromkeys(filter(None, around)))
        metrics = {
            name: _columns(self._metric(name, spans, start, end, points), ("time", "step", "value"))
            for name in self._series.latest_metrics()
        }
        return _columns(points, Point._fields) | {"metrics": metrics}

    def _metric(self, name: str, spans: int, start: float, end: float, points: list[Point]) -> list[MetricPoint]:
        """One user metric's downsampled points, with its last value extended to the end of the chart."""
        kept = thin(self._series.metric_points(name, start, end), spans, ["value"])
        if kept and points and points[-1].time > kept[-1].time:
            kept.append(kept[-1]._replace(time=points[-1].time, step=points[-1].step))
        return kept

    def _marks(self, start: float, end: float) -> list[dict[str, Any]]:
        """The events to mark on the charts. They are numbered over the whole run, so zooming keeps their numbers."""
        labelled = [(each, label) for each in self._events() if (label := _label(each))]
        numbered = [(number, *each) for number, each in enumerate(labelled, 1) if start <= each[0].time <= end]
        marks = []
        for number, event, label in numbered[-_MAX_MARKS:]:
            before = self._history.point_before(event.time)
            step = before.step if before else None
            marks.append({"number": number, "time": event.time, "step": step or 0, "label": label, "text": event.text})
        return marks


def _label(event: Event) -> str | None:
    if event.kind == "decision":
        return "planned stop" if event.action == "stop_at" else event.action
    if event.kind == "alert":
        return "alert" if " began: " in event.text else None
    return _MARKED_REVISIONS.get(event.text.split(" ", 1)[0]) if event.kind == "revision" else None


def _columns(rows: Sequence[NamedTuple], names: Sequence[str]) -> dict[str, Any]:
    return {name: [getattr(row, name) for row in rows] for name in names}
