"""A run's history and events in its database. Neither grows past a bound."""

from collections.abc import Iterable

from swarmpulse.peers.coordinator.database import Database
from swarmpulse.schemas.history import Event, Point
from swarmpulse.swarm.core.history import thin

MAX_POINTS, MAX_EVENTS = 30_000, 5_000
_KEPT_WHOLE = 10_000
_OLD_SPANS = 1_500  # each keeps nine points at most
_MAX_INTEGER = 2**63 - 1
_INSERT = f"REPLACE INTO history VALUES ({', '.join('?' * len(Point._fields))})"


class Journal:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add_points(self, points: Iterable[Point]) -> None:
        with self._database.writing():
            self._database.write(_INSERT, map(_storable, points))
            if self._database.query("SELECT count(*) FROM history")[0][0] > MAX_POINTS:
                old = self.points()[:-_KEPT_WHOLE]
                dropped = set(old) - set(thin(old, _OLD_SPANS))
                self._database.write("DELETE FROM history WHERE time = ?", [(point.time,) for point in dropped])

    def points(self, since: float = 0.0) -> list[Point]:
        rows = self._database.query("SELECT * FROM history WHERE time >= ? ORDER BY time", (since,))
        return list(map(Point._make, rows))

    def last_time(self) -> float | None:
        last: float | None = self._database.query("SELECT max(time) FROM history")[0][0]
        return last

    def add_events(self, events: list[Event]) -> None:
        if events:
            with self._database.writing():
                rows = [(event.time, event.kind, event.text) for event in events]
                self._database.write("INSERT INTO events (time, kind, text) VALUES (?, ?, ?)", rows)
                self._database.write(
                    "DELETE FROM events WHERE row <= (SELECT max(row) FROM events) - ?", [(MAX_EVENTS,)]
                )

    def decisions(self) -> list[Event]:
        return [
            Event(
                time=each.issued_at,
                kind="decision",
                text=f"{each.deed}: {each.reason}",
                action=each.action,
                signer=each.signer,
            )
            for each in self._database.decisions()
        ]

    def events(self, limit: int = MAX_EVENTS) -> list[Event]:
        """Oldest first. The `limit` is for each source, so that peers' comings and goings hide no decision."""
        with self._database.reading():
            rows = self._database.query("SELECT time, kind, text FROM events ORDER BY row DESC LIMIT ?", (limit,))
            events = [Event(time=time, kind=kind, text=text) for time, kind, text in reversed(rows)]
            events += [Event(time=time, kind="revision", text=text) for time, text in self._database.changes()[-limit:]]
            return sorted(events + self.decisions()[-limit:], key=lambda event: event.time)


def _storable(point: Point) -> list[object]:
    """Each peer's counter fits SQLite's integers, but their sum need not."""
    return [min(value, _MAX_INTEGER) if isinstance(value, int) else value for value in point]
