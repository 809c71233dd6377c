"""Custom metrics, and single peers' curves and events, in a run's database. None grows past a bound."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from swarmpulse.peers.coordinator.store.database import Database
from swarmpulse.peers.coordinator.store.history_store import storable
from swarmpulse.schemas.history import Event, MetricPoint, PeerPoint
from swarmpulse.swarm.metrics.history import thin
from swarmpulse.swarm.runtime.files import refuse_newer

FORMAT = 1
MAX_METRICS = 64
MAX_METRIC_POINTS = 6_000  # for each metric
MAX_PEER_POINTS = 200_000  # for all peers together
MAX_PEER_EVENTS = 50_000
_POINTS_IN_A_SPAN = 4  # the most that `thin` keeps of a span, counting the series' first point
_KEPT_WHOLE = 2_000
_OLD_SPANS = 1_000
_TABLES = [
    """CREATE TABLE IF NOT EXISTS metrics (
        time REAL, step INTEGER, name TEXT, value REAL, PRIMARY KEY (name, time)
    ) WITHOUT ROWID""",
    """CREATE TABLE IF NOT EXISTS peer_history (
        peer TEXT, time REAL, step INTEGER, loss REAL, samples_per_second REAL, samples INTEGER, computing_share REAL,
        gpu_temperature REAL, PRIMARY KEY (peer, time)
    ) WITHOUT ROWID""",
    "CREATE TABLE IF NOT EXISTS peer_events (row INTEGER PRIMARY KEY, peer TEXT, time REAL, kind TEXT, deed TEXT)",
]


class SeriesStore:
    """Stores custom metrics, and each peer's points and events. A metric has a point only where its value changes."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._peer_points: int | None = None
        refuse_newer(database.path, database.noted("series_format") or FORMAT, FORMAT)

    def latest_metrics(self) -> dict[str, MetricPoint]:
        rows = self._query("SELECT max(time), step, name, value FROM metrics GROUP BY name")
        return {point.name: point for point in map(MetricPoint._make, rows)}

    def metric_points(self, name: str, start: float = 0.0, end: float = 1e12) -> list[MetricPoint]:
        """A metric's points from `start` to `end`, and the one before `start`, whose value still holds there."""
        first = "coalesce((SELECT max(time) FROM metrics WHERE name = ?1 AND time <= ?2), ?2)"
        query = f"SELECT * FROM metrics WHERE name = ?1 AND time BETWEEN {first} AND ?3 ORDER BY time"
        return list(map(MetricPoint._make, self._query(query, (name, start, end))))

    def all_metric_points(self) -> list[MetricPoint]:
        return list(map(MetricPoint._make, self._query("SELECT * FROM metrics ORDER BY time, name")))

    def thinned_until(self) -> dict[str, float]:
        """For each thinned metric, the time before which it may have changed between two stored points."""
        return dict(json.loads(self._database.noted("metrics_thinned_until") or "{}"))

    def peer_events(self, peer: str) -> list[Event]:
        rows = self._query("SELECT time, kind, deed FROM peer_events WHERE peer = ? ORDER BY row", (peer,))
        return [Event(time=time, kind=kind, text=deed) for time, kind, deed in rows]

    def peer_points(self, peer: str, start: float = 0.0, end: float = 1e12) -> list[PeerPoint]:
        query = "SELECT * FROM peer_history WHERE peer = ? AND time BETWEEN ? AND ? ORDER BY time"
        return [PeerPoint._make(row[1:]) for row in self._query(query, (peer, start, end))]

    def add_metrics(self, points: Sequence[MetricPoint]) -> None:
        if not points:
            return
        database = self._database
        with database.writing():
            self._migrate()
            database.write("REPLACE INTO metrics VALUES (?, ?, ?, ?)", map(storable, points))
            for name in {point.name for point in points}:
                if database.query("SELECT count(*) FROM metrics WHERE name = ?", (name,))[0][0] > MAX_METRIC_POINTS:
                    old = self.metric_points(name)[:-_KEPT_WHOLE]
                    dropped = set(old) - set(thin(old, _OLD_SPANS, ["value"]))
                    kept_names = self.latest_metrics()
                    thinned = {each: at for each, at in self.thinned_until().items() if each in kept_names}
                    database.note("metrics_thinned_until", json.dumps(thinned | {name: old[-1].time}))
                    database.write(
                        "DELETE FROM metrics WHERE name = ? AND time = ?", [(name, each.time) for each in dropped]
                    )

    def forget_surplus_metrics(self) -> None:
        """Delete metrics beyond `MAX_METRICS`: only ones that nobody reports any more, the shortest first."""
        latest = self.latest_metrics()
        sizes = self._query("SELECT name, count(*) FROM metrics GROUP BY name ORDER BY 2")
        withdrawn = [(name,) for name, _ in sizes if latest[name].value is None]
        if len(latest) > MAX_METRICS:
            self._database.write("DELETE FROM metrics WHERE name = ?", withdrawn[: len(latest) - MAX_METRICS])

    def add_peer_events(self, rows: Sequence[tuple[str, float, str, str]]) -> None:
        """Store rows of (peer, time, kind, text), and drop the oldest beyond `MAX_PEER_EVENTS`."""
        if rows:
            with self._database.writing():
                self._migrate()
                self._database.write("INSERT INTO peer_events VALUES (NULL, ?, ?, ?, ?)", rows)
                surplus = "row <= (SELECT max(row) FROM peer_events) - ?"
                self._database.query(f"DELETE FROM peer_events WHERE {surplus}", (MAX_PEER_EVENTS,))

    def add_peer_points(self, points: Mapping[str, PeerPoint]) -> None:
        rows = [[peer, *storable(point)] for peer, point in points.items()]
        if not rows:
            return
        database = self._database
        with database.writing():
            self._migrate()
            database.write("REPLACE INTO peer_history VALUES (?, ?, ?, ?, ?, ?, ?, ?)", rows)
            count = self._count_peer_points() if self._peer_points is None else self._peer_points + len(rows)
            if count > MAX_PEER_POINTS:
                self._thin_peers()
                count = self._count_peer_points()
            self._peer_points = count

    def _thin_peers(self) -> None:
        """Thin the peers' points to half of `MAX_PEER_POINTS`, with an equal share for each peer."""
        sizes = self._database.query("SELECT peer, count(*) FROM peer_history GROUP BY peer")
        room = max(1, MAX_PEER_POINTS // 2 // len(sizes))
        for peer in (peer for peer, size in sizes if size > room):
            points = self.peer_points(peer)
            spans = room // _POINTS_IN_A_SPAN
            dropped = set(points) - set(thin(points, spans, ["loss"]) if spans else points[-room:])
            self._database.write(
                "DELETE FROM peer_history WHERE peer = ? AND time = ?", [(peer, each.time) for each in dropped]
            )

    def _count_peer_points(self) -> int:
        return int(self._database.query("SELECT count(*) FROM peer_history")[0][0])

    def _migrate(self) -> None:
        if not self._database.has_table("metrics"):
            for statement in _TABLES:
                self._database.query(statement)
            self._database.note("series_format", FORMAT)

    def _query(self, sql: str, values: Sequence[object] = ()) -> list[Any]:
        return self._database.query(sql, values) if self._database.has_table("metrics") else []
