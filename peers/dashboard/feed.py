"""The routes' responses, read from a state folder. The status is read a few times a second at most."""

import time
from dataclasses import asdict, replace
from functools import lru_cache
from typing import Any

from swarmpulse.peers.coordinator.store.history_store import HistoryStore
from swarmpulse.peers.coordinator.store.run_store import RunStore
from swarmpulse.peers.coordinator.store.series_store import SeriesStore
from swarmpulse.peers.dashboard.curves import Curves
from swarmpulse.peers.dashboard.queries import EventQuery, HistoryQuery, OnePeerQuery, PeerQuery
from swarmpulse.peers.dashboard.search import match_score, normalised
from swarmpulse.peers.dashboard.task_summary import describe_task
from swarmpulse.schemas.history import Event
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.schemas.status import PeerStatus, RunStatus
from swarmpulse.schemas.work import causes_in_words
from swarmpulse.swarm.metrics.leaderboard import Row, leaderboard
from swarmpulse.swarm.metrics.progress import GONE
from swarmpulse.swarm.metrics.verdicts import flags_in_words, is_counted

_FRESH_FOR = 0.25
_MOST_MACHINES = 100
_TARGETS = {"max_steps", "epochs", "max_samples", "max_tokens", "target_loss", "target_eval_loss", "patience"}


class NotFound(Exception):
    """A query names a run or a peer that does not exist."""


class Feed:
    """Answers the API's queries about one run. Not thread-safe."""

    def __init__(self, store: RunStore) -> None:
        self._store = store
        self._history_store = HistoryStore(store.database)
        self._curves = Curves(store.database, self._all_events)
        self._status = store.status()
        self._read_at = time.monotonic()
        self._events = lru_cache(maxsize=1)(lambda edition: self._history_store.events())

    @property
    def folder_name(self) -> str:
        return self._store.folder.path.name

    def current(self) -> RunStatus:
        if time.monotonic() - self._read_at > _FRESH_FOR:
            self._status = self._store.status()
            self._read_at = time.monotonic()
        return self._status

    def spec(self) -> RunSpec:
        return self._store.database.spec()

    def is_stale(self, status: RunStatus) -> bool:
        """Whether the coordinator is down or late with its figures. Those of a stopped run are final, not stale."""
        late = time.time() - status.updated_at > self.spec().longest_turn + 5
        return self._store.database.orders().stop is None and (late or not status.coordinator_alive)

    def status(self, query: PeerQuery) -> dict[str, Any]:
        status = self.current()
        spec = self.spec()
        rows = leaderboard(status.peers, shared=query.shared)
        matching = self._matching(rows, query)
        return status.model_dump(exclude={"peers"}) | {
            "peers": [_as_listed(row) for row in matching[query.offset : query.offset + query.limit]],
            "peers_total": len(rows),
            "peers_matching": len(matching),
            "stale": self.is_stale(status),
            "now": time.time(),
            "join_line": None if spec.key_mark else self._store.folder.recall().join_line,
            "has_key": spec.key_mark is not None,
            "dropped_in_words": causes_in_words(status.samples_dropped),
            "task": describe_task(spec, status),
            **spec.model_dump(include={"started_at", "invite_only", *_TARGETS}),
        }

    def peer(self, query: OnePeerQuery) -> dict[str, Any]:
        status = self.current()
        spec = self.spec()
        rows = leaderboard(status.peers)
        everyone = (*rows, *self._banned_rows())
        found = next(((row, each) for row in everyone for each in row.machines if each.id == query.id), None)
        if found is None:
            raise NotFound("No peer of this run has that ID.")
        row, peer = found
        account = self._store.ledger.account(peer.id)
        history = self._store.database.check_histories().peers.get(peer.id) if peer.flags else None
        fault = history.left_out if history else None
        flags = flags_in_words(peer, account, status, spec, fault) if account else []
        verdict = is_counted(peer, spec)
        return asdict(peer) | {
            "rank": row.rank or None,
            "contributors": len(rows),
            "share": row.credit / status.credit if row.rank and status.credit else None,
            "banned": not row.rank,
            "counted": verdict.counted,
            "verdict": verdict.text,
            "flags_in_words": [each._asdict() for each in flags],
            "machines": [{"id": each.id, "name": each.name} for each in row.machines[:_MOST_MACHINES]],
        }

    def history(self, query: HistoryQuery) -> dict[str, Any]:
        return self._curves.answer(query)

    def events(self, query: EventQuery) -> dict[str, Any]:
        if query.offset is None and not (query.kind or query.q or query.peer):
            events = self._history_store.events(query.limit)[::-1]
            return {"events": [each.model_dump() for each in events]}
        wanted = normalised(query.q.strip())
        events = self._all_events() if query.peer is None else self._events_of(query.peer)
        events = [each for each in reversed(events) if query.kind in (None, each.kind)]
        events = [each for each in events if wanted in normalised(each.text)] if wanted else events
        page = events[query.offset or 0 :][: query.limit]
        return {"events": [each.model_dump() for each in page], "matching": len(events)}

    def _all_events(self) -> list[Event]:
        return self._events(self._history_store.edition_of_events())

    def _events_of(self, peer_id: str) -> list[Event]:
        bans = [each for each in self._all_events() if each.kind == "revision" and peer_id in each.text]
        return sorted(SeriesStore(self._store.database).peer_events(peer_id) + bans, key=lambda each: each.time)

    def _matching(self, rows: list[Row], query: PeerQuery) -> list[Row]:
        """The rows that pass the query's filter and search, best match first. A search finds banned peers too."""
        wanted = normalised(query.q.strip())
        if query.only == "banned":
            rows = self._banned_rows()
        elif query.only == "active":
            rows = [row for row in rows if row.lead.state not in GONE]
        elif query.only == "flagged":
            rows = [row for row in rows if row.flags]
        elif wanted:
            rows = [*rows, *self._banned_rows()]
        if not wanted:
            return rows
        scored = [(max(match_score(each, wanted) for each in row.machines), row) for row in rows]
        return [row for score, row in sorted(scored, key=lambda each: -each[0]) if score]

    def _banned_rows(self) -> list[Row]:
        """Unranked rows for the banned peers, including any that were banned before they ever reported."""
        rows = []
        for peer_id in self.spec().banned:
            account = self._store.ledger.account(peer_id)
            known = account and replace(account.row, state=account.state(self._status.updated_at))
            rows.append(Row(0, 0, [known or PeerStatus(id=peer_id, state="lost")]))
        return rows


def _as_listed(row: Row) -> dict[str, Any]:
    first = row.machines[0]
    listed = {"rank": row.rank or None, **asdict(row.lead), "banned": not row.rank, "credit": row.credit}
    listed["machines"] = len(row.machines)
    if len(row.machines) > 1:
        listed |= {"id": first.id, "name": first.name, "samples_per_second": row.samples_per_second, "flags": row.flags}
    return listed
