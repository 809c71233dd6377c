"""A run's specs, decisions, totals and history, in SQLite. Several processes may have it open at once."""

import contextlib
import json
import os
import sqlite3
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any, cast

from pydantic import ValidationError

from swarmpulse.peers.coordinator.store.migrations import FORMAT, upgraded
from swarmpulse.schemas.admission import Grant
from swarmpulse.schemas.base import MAX_SENTENCE
from swarmpulse.schemas.checks import CheckHistories
from swarmpulse.schemas.decision import Decision
from swarmpulse.schemas.history import RollbackPoint
from swarmpulse.schemas.ledger import LAUNCH, PAGE_SIZE, Bookmark, Launch, Page
from swarmpulse.schemas.spec import Rollback, RunSpec
from swarmpulse.schemas.status import HeldOut, RunStatus
from swarmpulse.swarm.control.orders import Orders
from swarmpulse.swarm.control.target_loss import LossProfile
from swarmpulse.swarm.metrics.ledger import Ledger
from swarmpulse.swarm.runtime.errors import ConfigError
from swarmpulse.swarm.runtime.file_systems import is_on_network
from swarmpulse.swarm.runtime.files import refuse_newer

FILE_NAME = "run.db"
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
    """A run's SQLite database, on one connection for all threads. Methods raise `ConfigError` if it cannot be used."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / FILE_NAME
        self._on_network = is_on_network(folder)
        self._lock = threading.RLock()
        self._orders = 0, Orders()
        with self._explained():
            with contextlib.suppress(OSError):  # SQLite would make it readable for all, and explains any failure
                os.close(os.open(self.path, os.O_CREAT | os.O_EXCL, 0o600))
            self._db = sqlite3.connect(self._uri(), uri=True, timeout=30, isolation_level=None, check_same_thread=False)
            try:
                self._prepare()
            except BaseException:
                self._db.close()
                raise

    def _uri(self) -> str:
        """The URI to open: immutable in a read-only folder, where SQLite could not create its WAL files."""
        archived = not os.access(self.path.parent, os.W_OK) and not Path(f"{self.path}-wal").exists()
        return self.path.absolute().as_uri() + "?mode=ro&immutable=1" * archived

    def _prepare(self) -> None:
        (found,) = self._db.execute("PRAGMA user_version").fetchone()
        refuse_newer(self.path, found, FORMAT)
        self._db.execute("PRAGMA wal_autocheckpoint = 256")  # 4 MB
        if found == 0:
            if self._db.execute("SELECT 1 FROM sqlite_master").fetchone():
                raise ConfigError(f"{self.path} is another program's database. Choose another --state_dir.")
            self._db.execute("PRAGMA page_size = 16384")
        (mode,) = self._db.execute("PRAGMA journal_mode").fetchone()
        if self._on_network and mode == "wal":  # WAL's index is shared memory, which no other host sees
            self._db.execute("PRAGMA journal_mode = DELETE")
        elif found == 0 and not self._on_network:
            self._db.execute("PRAGMA journal_mode = WAL")
        if found == 0:
            self._db.executescript(_SCHEMA)

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def reading(self) -> contextlib.AbstractContextManager[None]:
        """A read transaction: all reads see one snapshot. On a local disk, it holds up no writer."""
        return self._transaction()

    def writing(self) -> contextlib.AbstractContextManager[None]:
        """A write transaction: no other writer can come between its reads and writes, and all commit or none."""
        return self._transaction("IMMEDIATE")

    def query(self, sql: str, values: Sequence[object] = ()) -> list[Any]:
        with self._transaction():
            return self._db.execute(sql, values).fetchall()

    def write(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        with self.writing():
            self._db.executemany(sql, rows)

    def has_table(self, name: str) -> bool:
        """Whether a table exists. Those newer than format 1 are made at first write, so reading changes nothing."""
        return bool(self.query("SELECT 1 FROM sqlite_master WHERE name = ?", (name,)))

    def edition(self) -> int:
        """A counter that rises with every spec and every decision."""
        return int(self.query(_EDITION)[0][0])

    def orders(self) -> Orders:
        with self._transaction():
            if (edition := self.edition()) != self._orders[0]:
                newest = self.query("SELECT spec FROM specs ORDER BY revision DESC LIMIT 1")
                spec = _spec_in(newest[0][0]) if newest else None
                self._orders = edition, Orders(spec).with_decisions(self.decisions())
            return self._orders[1]

    def spec(self) -> RunSpec:
        """The newest spec. The run must have been created."""
        spec = self.orders().spec
        assert spec is not None
        return spec

    def specs(self) -> list[RunSpec]:
        """Every revision of the spec, oldest first."""
        with self._transaction():
            return [_spec_in(spec) for (spec,) in self.query("SELECT spec FROM specs ORDER BY revision")]

    def given(self) -> dict[str, Any]:
        """The settings that the coordinator has been started with."""
        return dict(json.loads(self.noted("given") or "{}"))

    def note_given(self, settings: Mapping[str, Any]) -> None:
        self.note("given", json.dumps(self.given() | dict(settings)))

    def accepted(self) -> dict[str, int] | None:
        """Each peer's samples in a sparse run's steps."""
        noted = self.noted("accepted")
        return noted and dict(json.loads(noted))

    def note_accepted(self, samples: Mapping[str, int]) -> None:
        self.note("accepted", json.dumps(samples))

    def taken(self) -> dict[str, int] | None:
        """Each peer's `accepted` samples plus those in the open step, or None unless this coordinator leads."""
        return cast(dict[str, int] | None, json.loads(self.noted("taken") or "null"))

    def note_taken(self, samples: Mapping[str, int] | None) -> None:
        self.note("taken", json.dumps(samples))

    def model_step(self) -> int:
        last = self.last_status()
        return (last and last.model_step) or 0

    def check_histories(self) -> CheckHistories:
        return CheckHistories.model_validate_json(self.noted("conducts") or "{}")

    def note_check_histories(self, histories: CheckHistories) -> None:
        self.note("conducts", histories.model_dump_json())

    def rollbacks(self) -> list[RollbackPoint]:
        return list(map(RollbackPoint._make, json.loads(self.noted("rollbacks") or "[]")))

    def has_settled(self, order: Rollback) -> bool:
        """Whether the rollback has been carried out, or has failed and been withdrawn."""
        return any(done.revision >= order.revision for done in self.rollbacks()) or self.spec().rollback is None

    def note_rollback(self, done: RollbackPoint) -> None:
        self.note("rollbacks", json.dumps([*self.rollbacks(), done]))

    def held_out(self) -> HeldOut | None:
        noted = self.noted("held_out")
        return HeldOut.model_validate_json(noted) if noted else None

    def note_held_out(self, held_out: HeldOut | None) -> None:
        self.note("held_out", held_out.model_dump_json() if held_out else "")

    def alerts(self) -> dict[str, float]:
        return dict(json.loads(self.noted("alerts") or "{}"))

    def note_alerts(self, firing: Mapping[str, float]) -> None:
        self.note("alerts", json.dumps(firing))

    def loss_profiles(self) -> dict[str, LossProfile]:
        return {peer: LossProfile(*each) for peer, each in json.loads(self.noted("loss_profiles") or "{}").items()}

    def note_loss_profiles(self, profiles: Mapping[str, LossProfile]) -> None:
        self.note("loss_profiles", json.dumps(profiles))

    def changes(self) -> list[tuple[float, str]]:
        """When each later revision of the spec was made, and why."""
        fields = "json_extract(spec, '$.revised_at'), json_extract(spec, '$.change')"
        return self.query(f"SELECT {fields} FROM specs WHERE revision > 1 ORDER BY revision")

    def decisions(self) -> list[Decision]:
        with self._transaction():
            rows = self.query("SELECT decision FROM decisions ORDER BY issued_at")
            return [Decision.model_validate_json(decision) for (decision,) in rows]

    def add_spec(self, spec: RunSpec) -> None:
        with self.writing():
            self.write("INSERT OR IGNORE INTO specs VALUES (?, ?)", [(spec.revision, spec.model_dump_json())])
            self.raise_format()

    def raise_format(self) -> None:
        """Mark the database with the current format, so that older releases refuse it rather than misread new rows."""
        self.query(f"PRAGMA user_version = {FORMAT}")

    def revise(self, spec: RunSpec, change: str) -> None:
        self.add_spec(spec.revised(change[:MAX_SENTENCE], time.time()))

    def add_decisions(self, decisions: Iterable[Decision]) -> None:
        """Store the decisions that are not there yet."""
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
        """The expiry for our next record: after the last, even if the clock steps back, as replicas keep the later."""
        with self.writing():
            last = self.noted("expiry") or 0
            # A last expiry that is over a day ahead came from a wrong clock, and no other node has accepted it.
            self.note("expiry", expiry := last + 0.001 if wanted <= last < wanted + 86400 else wanted)
            return float(expiry)

    def save_turn(self, launches: Iterable[Launch], status: RunStatus) -> None:
        in_order = sorted(launches, key=attrgetter("peer_id"))  # index order halves SQLite's work
        dump = LAUNCH.serializer.to_json
        rows = ((each.peer_id, each.report.launch, dump(each, exclude_none=True)) for each in in_order)
        with self.writing():
            self.write("REPLACE INTO launches (peer, launch, entry) VALUES (?, ?, ?)", rows)
            self.note("status", status.model_dump_json(exclude={"peers"}))

    def last_status(self) -> RunStatus | None:
        """The status of the last refresh, without its peers, which follow from the ledger."""
        with self._transaction():
            status = self.noted("status")
            return status and RunStatus.model_validate_json(status)

    def launches_after(self, row: int) -> tuple[list[Launch], int]:
        """The launches that have changed since `row`, and the last row's number."""
        with self._transaction():
            rows = self.query("SELECT row, entry FROM launches WHERE row > ? ORDER BY row", (row,))
            return [_launch_in(entry) for _, entry in rows], rows[-1][0] if rows else row

    def ledger(self) -> Ledger:
        return Ledger(self.launches_after(0)[0])

    def page_after(self, mark: Bookmark) -> Page:
        """The next page of launches and decisions after `mark`. A changed launch gets a new row, so none is missed."""
        with self._transaction():
            query = f"WHERE row > ? ORDER BY row LIMIT {PAGE_SIZE}"
            launches = self.query(f"SELECT row, entry FROM launches {query}", (mark.launches,))
            decisions = self.query(f"SELECT row, decision FROM decisions {query}", (mark.decisions,))
            return Page(
                bookmark=Bookmark(
                    epoch=mark.epoch,
                    launches=launches[-1][0] if launches else mark.launches,
                    decisions=decisions[-1][0] if decisions else mark.decisions,
                ),
                launches=[_launch_in(entry) for _, entry in launches],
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
                self._orders = 0, Orders()  # the cache may hold what has just been rolled back
                raise

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            raise ConfigError(f"Cannot use {self.path}: {error}. Check its permissions and the free space.") from None
        except (sqlite3.DatabaseError, ValidationError):
            raise ConfigError(f"{self.path} is damaged and was left as it is. Restore it from a copy.") from None


def _spec_in(row: str) -> RunSpec:
    return RunSpec.model_validate_json(upgraded("specs", row))


def _launch_in(row: bytes) -> Launch:
    return LAUNCH.validate_json(upgraded("launches", row))
