"""A run's books, in SQLite. The coordinator, `swarmpulse status` and `swarmpulse stop` may all have them open."""

import contextlib
import sqlite3
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from pydantic import ValidationError

from swarmpulse.schemas.decision import Decision
from swarmpulse.schemas.report import Report
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.schemas.status import RunStatus
from swarmpulse.swarm.core.ledger import Launch, Ledger
from swarmpulse.swarm.core.orders import Orders
from swarmpulse.swarm.errors import ConfigError
from swarmpulse.swarm.files import refuse_newer

FILE_NAME = "run.db"
FORMAT = 1
_SCHEMA = f"""
BEGIN;
CREATE TABLE specs (revision INTEGER PRIMARY KEY, spec TEXT NOT NULL);
CREATE TABLE decisions (
    number INTEGER PRIMARY KEY, signer TEXT NOT NULL, decision TEXT NOT NULL, announced INTEGER NOT NULL DEFAULT 0
);
CREATE TABLE launches (
    peer TEXT NOT NULL, launch TEXT NOT NULL, heard_at REAL NOT NULL, report TEXT NOT NULL, PRIMARY KEY (peer, launch)
);
CREATE TABLE latest (name TEXT PRIMARY KEY, value NOT NULL);
PRAGMA user_version = {FORMAT};
COMMIT;
"""


class Database:
    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE_NAME
        self._lock = threading.RLock()
        with self._explained():
            self._db = sqlite3.connect(self._path, timeout=30, isolation_level=None, check_same_thread=False)
            try:
                self._prepare()
            except BaseException:
                self._db.close()
                raise

    def _prepare(self) -> None:
        (found,) = self._db.execute("PRAGMA user_version").fetchone()
        refuse_newer(self._path, found, FORMAT)
        if found == 0:
            if self._db.execute("SELECT 1 FROM sqlite_master").fetchone():
                raise ConfigError(f"{self._path} is another program's database. Choose another --state_dir.")
            self._db.execute("PRAGMA journal_mode = WAL")
            self._db.executescript(_SCHEMA)

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def orders(self) -> Orders:
        with self._transaction():
            spec = self._db.execute("SELECT spec FROM specs ORDER BY revision DESC LIMIT 1").fetchone()
            decision = self._db.execute("SELECT decision FROM decisions ORDER BY number DESC LIMIT 1").fetchone()
            return Orders(
                spec and RunSpec.model_validate_json(spec[0]), decision and Decision.model_validate_json(decision[0])
            )

    def add_spec(self, spec: RunSpec) -> None:
        with self._transaction("IMMEDIATE"):
            self._db.execute("INSERT INTO specs VALUES (?, ?)", (spec.revision, spec.model_dump_json()))

    def add_decision(self, signer: str, decide: Callable[[Orders], Decision | None]) -> Orders:
        """`decide` sees the latest orders under a write lock, so that two deciders never use one number."""
        with self._transaction("IMMEDIATE"):
            if decision := decide(self.orders()):
                self._db.execute(
                    "INSERT INTO decisions (number, signer, decision) VALUES (?, ?, ?)",
                    (decision.number, signer, decision.model_dump_json()),
                )
            return self.orders()

    def mark_announced(self, decision: Decision) -> None:
        with self._transaction("IMMEDIATE"):
            self._db.execute("UPDATE decisions SET announced = 1 WHERE number = ?", (decision.number,))

    def was_announced(self, decision: Decision) -> bool:
        with self._transaction():
            query = "SELECT 1 FROM decisions WHERE number = ? AND announced"
            return self._db.execute(query, (decision.number,)).fetchone() is not None

    def later_expiry(self, wanted: float) -> float:
        """Replicas keep the later expiry, so each one that we sign follows the last, even if the clock steps back."""
        with self._transaction("IMMEDIATE"):
            last = self._db.execute("SELECT value FROM latest WHERE name = 'expiry'").fetchone()
            expiry = max(wanted, last[0] + 0.001) if last else wanted
            self._db.execute("REPLACE INTO latest VALUES ('expiry', ?)", (expiry,))
            return float(expiry)

    def save_turn(self, launches: Iterable[Launch], status: RunStatus) -> None:
        rows = [(each.peer_id, each.report.launch, each.heard_at, each.report.model_dump_json()) for each in launches]
        with self._transaction("IMMEDIATE"):
            self._db.executemany("REPLACE INTO launches VALUES (?, ?, ?, ?)", rows)
            self._db.execute("REPLACE INTO latest VALUES ('status', ?)", (status.model_dump_json(exclude={"peers"}),))

    def last_turn(self) -> tuple[Ledger, RunStatus | None]:
        """The status comes without its peers: they follow from the ledger."""
        with self._transaction():
            rows = self._db.execute("SELECT peer, report, heard_at FROM launches")
            ledger = Ledger(Launch(peer, Report.model_validate_json(report), at) for peer, report, at in rows)
            status = self._db.execute("SELECT value FROM latest WHERE name = 'status'").fetchone()
            return ledger, status and RunStatus.model_validate_json(status[0])

    @contextlib.contextmanager
    def _transaction(self, mode: str = "DEFERRED") -> Iterator[None]:
        with self._lock, self._explained():
            if self._db.in_transaction:
                yield
                return
            self._db.execute(f"BEGIN {mode}")
            with self._db:
                yield

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            raise ConfigError(f"Cannot use {self._path}: {error}. Check its permissions and the free space.") from None
        except (sqlite3.DatabaseError, ValidationError):
            raise ConfigError(f"{self._path} is damaged and was left as it is. Restore it from a copy.") from None
