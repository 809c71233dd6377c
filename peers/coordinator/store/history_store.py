"""A run's history and events in its database. Neither grows past a bound."""

import json
from collections.abc import Iterable

from swarmpulse.peers.coordinator.store.database import Database
from swarmpulse.schemas.history import Event, Outage, Point
from swarmpulse.swarm.metrics.history import thin

MAX_POINTS = 30_000
MAX_EVENTS = 5_000
MAX_OUTAGES = 1_000
_KEPT_WHOLE = 10_000
_OLD_SPANS = 1_500  # each keeps nine points at most
_MAX_INTEGER = 2**63 - 1
_USUAL_TURN = 20.0
_SLOW_TURN = 5.0
_INSERT = f"REPLACE INTO history VALUES ({', '.join('?' * len(Point._fields))})"
_GAPS = """
SELECT * FROM (SELECT lag(time) OVER (ORDER BY time) AS start, time FROM history WHERE time >= ?) WHERE time - start > ?
"""
_BEFORE_STARTS = """
SELECT DISTINCT (SELECT max(time) FROM history WHERE time < events.time), time
FROM events WHERE kind = 'coordinator' AND text LIKE '%the run' AND time <= ? ORDER BY time
"""
_OLDEST_EVENTS = """
DELETE FROM events WHERE row IN (
    SELECT row FROM events WHERE (kind IN ('joined', 'left', 'lost')) = ? ORDER BY row DESC LIMIT -1 OFFSET ?
)"""


class HistoryStore:
    """A run's past figures and events, in its database."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def add_points(self, points: Iterable[Point]) -> None:
        with self._database.writing():
            if self._database.noted("whole_from") is None:
                self._note_outages(self._whole_from())
            self._database.write(_INSERT, map(storable, points))
            if self._database.query("SELECT count(*) FROM history")[0][0] > MAX_POINTS:
                old = self.points()[:-_KEPT_WHOLE]
                self._note_outages(old[-1].time)
                dropped = set(old) - set(thin(old, _OLD_SPANS))
                self._database.write("DELETE FROM history WHERE time = ?", [(point.time,) for point in dropped])

    def points(self, since: float = 0.0, until: float = 1e12) -> list[Point]:
        rows = self._database.query("SELECT * FROM history WHERE time BETWEEN ? AND ? ORDER BY time", (since, until))
        return list(map(Point._make, rows))

    def point_before(self, time: float) -> Point | None:
        rows = self._database.query("SELECT * FROM history WHERE time <= ? ORDER BY time DESC LIMIT 1", (time,))
        return Point._make(rows[0]) if rows else None

    def point_after(self, time: float) -> Point | None:
        rows = self._database.query("SELECT * FROM history WHERE time >= ? ORDER BY time LIMIT 1", (time,))
        return Point._make(rows[0]) if rows else None

    def last_time(self) -> float | None:
        last: float | None = self._database.query("SELECT max(time) FROM history")[0][0]
        return last

    def times_of_steps(self, first: float, last: float) -> tuple[float, float]:
        """The times of the first and last points within these steps or, if there are none, of the two around them."""
        start = "SELECT min(time) FROM history WHERE step >= ?"
        end = "SELECT max(time) FROM history WHERE step <= ?"
        found = self._database.query(f"SELECT coalesce(({start}), 1e12), coalesce(({end}), 0)", (first, last))[0]
        return min(found), max(found)

    def outages(self) -> list[Outage]:
        """Gaps in the history, noted before thinning adds false ones. Version 1 noted none, so its starts are used."""
        database = self._database
        spec = database.orders().spec
        longest = (spec.longest_turn if spec else _USUAL_TURN) + _SLOW_TURN
        with database.reading():
            whole_from = self._whole_from()
            noted = database.noted("outages")
            old = json.loads(noted) if noted else database.query(_BEFORE_STARTS, (whole_from,))
            found = [*old, *database.query(_GAPS, (whole_from, longest))]
        return [Outage(start, end) for start, end in found if start is not None and end - start > longest]

    def add_events(self, events: list[Event]) -> None:
        """Store events, dropping the oldest. Joins and departures have their own bound, so they evict no others."""
        if events:
            with self._database.writing():
                rows = [(event.time, event.kind, event.text) for event in events]
                self._database.write("INSERT INTO events (time, kind, text) VALUES (?, ?, ?)", rows)
                self._database.write(_OLDEST_EVENTS, [(True, MAX_EVENTS), (False, MAX_EVENTS)])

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

    def events(self, limit: int = 2 * MAX_EVENTS) -> list[Event]:
        """Events, revisions and decisions, oldest first. `limit` is for each, so that busy peers hide no decision."""
        with self._database.reading():
            rows = self._database.query("SELECT time, kind, text FROM events ORDER BY row DESC LIMIT ?", (limit,))
            events = [Event(time=time, kind=kind, text=text) for time, kind, text in reversed(rows)]
            events += [Event(time=time, kind="revision", text=text) for time, text in self._database.changes()[-limit:]]
            return sorted(events + self.decisions()[-limit:], key=lambda event: event.time)

    def edition_of_events(self) -> tuple[int, int]:
        """A value that changes whenever the result of `events` does."""
        return self._database.query("SELECT max(row) FROM events")[0][0], self._database.edition()

    def _whole_from(self) -> float:
        """The time after which no point has been thinned out."""
        if (noted := self._database.noted("whole_from")) is not None:
            return float(noted)
        rows = self._database.query("SELECT time FROM history ORDER BY time DESC LIMIT 1 OFFSET ?", (_KEPT_WHOLE,))
        return float(rows[0][0]) if rows else 0.0

    def _note_outages(self, until: float) -> None:
        self._database.note(
            "outages", json.dumps([each for each in self.outages() if each.end <= until][-MAX_OUTAGES:])
        )
        self._database.note("whole_from", until)


def storable(row: Iterable[object]) -> list[object]:
    """`row` with its integers capped at SQLite's largest. Each peer's counter fits, but their sum need not."""
    return [min(value, _MAX_INTEGER) if isinstance(value, int) else value for value in row]
