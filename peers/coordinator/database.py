"""A run's books, in SQLite. The coordinator, `swarmpulse status` and `swarmpulse stop` may all have them open."""

import contextlib
import os
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from swarmpulse.schemas.admission import Grant
from swarmpulse.schemas.decision import Decision
from swarmpulse.schemas.ledger import LAUNCH, PAGE_SIZE, Bookmark, Launch, Page
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.schemas.status import RunStatus
from swarmpulse.swarm.core.ledger import Ledger
from swarmpulse.swarm.core.orders import Orders
from swarmpulse.swarm.errors import ConfigError
from swarmpulse.swarm.files import refuse_newer

FILE_NAME = "run.db"
FORMAT = 1
_SCHEMA = f"""
BEGIN;
CREATE TABLE specs (revision INTEGER PRIMARY KEY, spec TEXT NOT NULL);
CREATE TABLE decisions (
    row INTEGER PRIMARY KEY AUTOINCREMENT, signer TEXT NOT NULL, number INTEGER NOT NULL, issued_at REAL NOT NULL,
    decision TEXT NOT NULL, UNIQUE (signer, number, issued_at)
);
CREATE TABLE launches (
    row INTEGER PRIMARY KEY, peer TEXT NOT NULL, launch TEXT NOT NULL, entry BLOB NOT NULL,
    UNIQUE (peer, launch)
);
CREATE TABLE invitations (id TEXT PRIMARY KEY, issued_at REAL NOT NULL, public_half TEXT NOT NULL);
CREATE TABLE history (
    time REAL PRIMARY KEY, step INTEGER, loss REAL, eval_loss REAL, samples_per_second REAL, tokens_per_second REAL,
    active_peers INTEGER NOT NULL, samples_total INTEGER NOT NULL, tokens_total INTEGER
) WITHOUT ROWID;
CREATE TABLE events (row INTEGER PRIMARY KEY, time REAL NOT NULL, kind TEXT NOT NULL, text TEXT NOT NULL);
CREATE TABLE latest (name TEXT PRIMARY KEY, value NOT NULL);
PRAGMA user_version = {FORMAT};
COMMIT;
"""
_EDITION = "SELECT (SELECT coalesce(max(revision), 0) FROM specs) + (SELECT coalesce(max(row), 0) FROM decisions)"


class Database:
    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE_NAME
        self._lock = threading.RLock()
        self._orders = 0, Orders()
        with self._explained():
            with contextlib.suppress(OSError):  # SQLite would make it readable for all, and explains any failure
                os.close(os.open(self._path, os.O_CREAT | os.O_EXCL, 0o600))
            self._db = sqlite3.connect(self._uri(), uri=True, timeout=30, isolation_level=None, check_same_thread=False)
            try:
                self._prepare()
            except BaseException:
                self._db.close()
                raise

    def _uri(self) -> str:
        """To read a database in WAL mode, SQLite wants to create files beside it. An archived folder allows none."""
        archived = not os.access(self._path.parent, os.W_OK) and not Path(f"{self._path}-wal").exists()
        return self._path.absolute().as_uri() + "?mode=ro&immutable=1" * archived

    def _prepare(self) -> None:
        (found,) = self._db.execute("PRAGMA user_version").fetchone()
        refuse_newer(self._path, found, FORMAT)
        self._db.execute("PRAGMA wal_autocheckpoint = 256")  # 4 MB
        if found == 0:
            if self._db.execute("SELECT 1 FROM sqlite_master").fetchone():
                raise ConfigError(f"{self._path} is another program's database. Choose another --state_dir.")
            self._db.execute("PRAGMA page_size = 16384")
            self._db.execute("PRAGMA journal_mode = WAL")
            self._db.executescript(_SCHEMA)

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def reading(self) -> contextlib.AbstractContextManager[None]:
        """All that is read under it is from one moment. It holds up no writer."""
        return self._transaction()

    def writing(self) -> contextlib.AbstractContextManager[None]:
        """Under this lock, what is read stays true until what follows from it is written, all of it or none."""
        return self._transaction("IMMEDIATE")

    def query(self, sql: str, values: Sequence[object] = ()) -> list[Any]:
        with self._transaction():
            return self._db.execute(sql, values).fetchall()

    def write(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        with self.writing():
            self._db.executemany(sql, rows)

    def edition(self) -> int:
        """It rises with every spec and every decision."""
        return int(self.query(_EDITION)[0][0])

    def orders(self) -> Orders:
        with self._transaction():
            if (edition := self.edition()) != self._orders[0]:
                newest = self.query("SELECT spec FROM specs ORDER BY revision DESC LIMIT 1")
                spec = RunSpec.model_validate_json(newest[0][0]) if newest else None
                self._orders = edition, Orders(spec).with_decisions(self.decisions())
            return self._orders[1]

    def changes(self) -> list[tuple[float, str]]:
        """When each later revision of the spec was made, and why."""
        fields = "json_extract(spec, '$.revised_at'), json_extract(spec, '$.change')"
        return self.query(f"SELECT {fields} FROM specs WHERE revision > 1 ORDER BY revision")

    def decisions(self) -> list[Decision]:
        with self._transaction():
            rows = self.query("SELECT decision FROM decisions ORDER BY issued_at")
            return [Decision.model_validate_json(decision) for (decision,) in rows]

    def add_spec(self, spec: RunSpec) -> None:
        self.write("INSERT OR IGNORE INTO specs VALUES (?, ?)", [(spec.revision, spec.model_dump_json())])

    def add_decisions(self, decisions: Iterable[Decision]) -> None:
        """Those that are there already are skipped."""
        self.write(
            "INSERT OR IGNORE INTO decisions (signer, number, issued_at, decision) VALUES (?, ?, ?, ?)",
            [(each.signer, each.number, each.issued_at, each.model_dump_json()) for each in decisions],
        )

    def add_invitation(self, grant: Grant, now: float) -> None:
        self.write("INSERT INTO invitations VALUES (?, ?, ?)", [(grant.id, now, grant.model_dump_json())])

    def invitations(self) -> list[Grant]:
        with self._transaction():
            rows = self.query("SELECT public_half FROM invitations ORDER BY issued_at")
            return [Grant.model_validate_json(grant) for (grant,) in rows]

    def noted(self, name: str) -> Any:
        return next((value for (value,) in self.query("SELECT value FROM latest WHERE name = ?", (name,))), None)

    def note(self, name: str, value: str | float) -> None:
        self.write("REPLACE INTO latest VALUES (?, ?)", [(name, value)])

    def later_expiry(self, wanted: float) -> float:
        """Replicas keep the later expiry, so each one that we sign follows the last, even if the clock steps back."""
        with self.writing():
            last = self.noted("expiry") or 0
            # One that is over a day ahead came from a wrong clock, and no other node has taken it.
            self.note("expiry", expiry := last + 0.001 if wanted <= last < wanted + 86400 else wanted)
            return float(expiry)

    def save_turn(self, launches: Iterable[Launch], status: RunStatus) -> None:
        in_order = sorted(launches, key=attrgetter("peer_id"))  # that of the index, which halves SQLite's work
        dump = LAUNCH.serializer.to_json
        rows = ((each.peer_id, each.report.launch, dump(each, exclude_none=True)) for each in in_order)
        with self.writing():
            self.write("REPLACE INTO launches (peer, launch, entry) VALUES (?, ?, ?)", rows)
            self.note("status", status.model_dump_json(exclude={"peers"}))

    def last_status(self) -> RunStatus | None:
        """It comes without its peers: they follow from the ledger."""
        with self._transaction():
            status = self.noted("status")
            return status and RunStatus.model_validate_json(status)

    def launches_after(self, row: int) -> tuple[list[Launch], int]:
        """Those that have changed since that row, and the last row."""
        with self._transaction():
            rows = self.query("SELECT row, entry FROM launches WHERE row > ? ORDER BY row", (row,))
            return [LAUNCH.validate_json(entry) for _, entry in rows], rows[-1][0] if rows else row

    def ledger(self) -> Ledger:
        return Ledger(self.launches_after(0)[0])

    def page_after(self, mark: Bookmark) -> Page:
        """A launch that changes gets a new row, so the rows after a bookmark are all that its reader lacks."""
        with self._transaction():
            query = f"WHERE row > ? ORDER BY row LIMIT {PAGE_SIZE}"
            launches = self.query(f"SELECT row, entry FROM launches {query}", (mark.launches,))
            decisions = self.query(f"SELECT row, decision FROM decisions {query}", (mark.decisions,))
            return Page(
                bookmark=Bookmark(
                    books=mark.books,
                    launches=launches[-1][0] if launches else mark.launches,
                    decisions=decisions[-1][0] if decisions else mark.decisions,
                ),
                launches=[LAUNCH.validate_json(entry) for _, entry in launches],
                decisions=[Decision.model_validate_json(decision) for _, decision in decisions],
            )

    @contextlib.contextmanager
    def _transaction(self, mode: str = "DEFERRED") -> Iterator[None]:
        with self._lock, self._explained():
            if self._db.in_transaction:
                yield
                return
            self._db.execute(f"BEGIN {mode}")
            try:
                with self._db:
                    yield
            except BaseException:
                self._orders = 0, Orders()  # it may hold what has just been rolled back
                raise

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            raise ConfigError(f"Cannot use {self._path}: {error}. Check its permissions and the free space.") from None
        except (sqlite3.DatabaseError, ValidationError):
            raise ConfigError(f"{self._path} is damaged and was left as it is. Restore it from a copy.") from None
