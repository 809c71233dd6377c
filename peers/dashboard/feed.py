"""What the routes answer, from a state folder. However many ask, the database is read a few times a second at most."""

import time
import unicodedata
from dataclasses import asdict
from functools import lru_cache
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from swarmpulse.peers.coordinator.books import Books
from swarmpulse.peers.coordinator.journal import Journal
from swarmpulse.schemas.history import Point
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.schemas.status import PeerStatus, RunStatus
from swarmpulse.swarm.core.history import thin
from swarmpulse.swarm.core.progress import GONE

_FRESH_FOR = 0.25
_MAX_MARKS = 200
_TARGETS = {"max_steps", "max_samples", "max_tokens", "target_loss"}


class _Query(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class PeerQuery(_Query):
    offset: int = Field(0, ge=0)
    limit: int = Field(100, ge=0, le=1000)
    q: str = Field("", max_length=64)
    only: Literal["all", "active", "flagged"] = "all"


class HistoryQuery(_Query):
    spans: int = Field(300, ge=1, le=2000)
    last: float | None = Field(None, gt=0)


class EventQuery(_Query):
    limit: int = Field(100, ge=1, le=1000)


class Feed:
    """For one thread."""

    def __init__(self, books: Books) -> None:
        self._books, self._journal = books, Journal(books.database)
        self._status, self._read_at = books.status(), time.monotonic()
        self._thinned = lru_cache(maxsize=16)(self._thin)

    def current(self) -> RunStatus:
        if time.monotonic() - self._read_at > _FRESH_FOR:
            self._status, self._read_at = self._books.status(), time.monotonic()
        return self._status

    def spec(self) -> RunSpec:
        spec = self._books.database.orders().spec
        assert spec is not None
        return spec

    def is_stale(self, status: RunStatus) -> bool:
        """The last figures of a run that has ended are not stale: they are final."""
        late = time.time() - status.updated_at > self.spec().longest_turn + 5
        return self._books.database.orders().stop is None and (late or not status.coordinator_alive)

    def status(self, query: PeerQuery) -> dict[str, Any]:
        status, spec, wanted = self.current(), self.spec(), _folded(query.q.strip())
        ranked = [(rank, peer) for rank, peer in enumerate(status.peers, 1) if _matches(peer, query.only, wanted)]
        page = ranked[query.offset : query.offset + query.limit]
        return status.model_dump(exclude={"peers"}) | {
            "peers": [{"rank": rank, **asdict(peer)} for rank, peer in page],
            "peers_total": len(status.peers),
            "peers_matching": len(ranked),
            "stale": self.is_stale(status),
            "now": time.time(),
            "join_line": self._books.folder.recall().join_line,
            **spec.model_dump(include={"started_at", "invite_only", *_TARGETS}),
        }

    def history(self, query: HistoryQuery) -> dict[str, Any]:
        marks = [each.model_dump() for each in self._journal.decisions()[-_MAX_MARKS:]]
        columns = self._thinned(query, self._journal.last_time())
        return {**columns, "decisions": marks, "longest_turn": self.spec().longest_turn}

    def events(self, query: EventQuery) -> dict[str, Any]:
        return {"events": [each.model_dump() for each in reversed(self._journal.events(query.limit))]}

    def _thin(self, query: HistoryQuery, last_time: float | None) -> dict[str, list[Any]]:
        points = self._journal.points(since=last_time - query.last if last_time and query.last else 0.0)
        kept = thin(points, query.spans)
        return {name: [point[column] for point in kept] for column, name in enumerate(Point._fields)}


def _matches(peer: PeerStatus, only: str, wanted: str) -> bool:
    if (only == "active" and peer.state in GONE) or (only == "flagged" and not peer.flags):
        return False
    return not wanted or wanted in _folded(f"{peer.name or ''} {peer.id} {peer.device or ''}")


def _folded(text: str) -> str:
    """Without case or accents."""
    if text.isascii():
        return text.lower()
    return "".join(char for char in unicodedata.normalize("NFKD", text.casefold()) if not unicodedata.combining(char))
