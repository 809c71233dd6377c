"""Whose updates made each step of a sparse run. It outlasts the steps themselves, and does not grow past a bound."""

import base64
import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from swarmpulse.peers.coordinator.store.database import Database
from swarmpulse.schemas.chain import PART_SIZE, Step
from swarmpulse.schemas.history import StepEntry
from swarmpulse.swarm.protocol.blobs import digest_of
from swarmpulse.swarm.protocol.documents import verify_document
from swarmpulse.swarm.protocol.records import Rejected
from swarmpulse.swarm.runtime.errors import ConfigError

MAX_BYTES = 2**26
_TABLES = [
    """CREATE TABLE IF NOT EXISTS steps (
        bytes_so_far INTEGER PRIMARY KEY, step INTEGER NOT NULL, digest TEXT NOT NULL UNIQUE, document BLOB NOT NULL,
        credit BLOB NOT NULL, undone INTEGER NOT NULL
    )""",
    "CREATE INDEX IF NOT EXISTS steps_in_order ON steps (step)",
]


class RecordedStep(NamedTuple):
    """One step, as a row of `swarmpulse export --table steps`."""

    step: int
    closed_at: float
    undone: bool
    """Whether a rollback, or another coordinator's chain, has taken this step out of the model."""
    samples: dict[str, int]
    signer: str
    digest: str
    parent: str | None
    document: str
    """The signed step, in base64."""


class StepRecord:
    """The log of a sparse run's signed steps. Its table is made with the first step, so other runs have none."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def holds(self, digest: str) -> bool:
        query = "SELECT 1 FROM steps WHERE digest = ? AND NOT undone"
        return self._database.has_table("steps") and bool(self._database.query(query, (digest,)))

    def add(self, entries: Sequence[StepEntry]) -> None:
        """Append consecutive steps, and mark as undone any stored steps with their numbers or higher ones."""
        database = self._database
        with database.writing():
            for statement in _TABLES:
                database.query(statement)
            first_replaced = entries[0].step + (not entries[0].credit)  # a checkpoint still holds that step's work
            database.write("UPDATE steps SET undone = 1 WHERE step >= ?", [(first_replaced,)])
            size = database.query("SELECT coalesce(max(bytes_so_far), 0) FROM steps")[0][0]
            for entry in entries:
                size += len(entry.document) + len(entry.credit)
                database.write("REPLACE INTO steps VALUES (?, ?, ?, ?, ?, 0)", [(size, *entry)])
            database.write("DELETE FROM steps WHERE bytes_so_far <= ?", [(size - MAX_BYTES,)])

    def steps(self) -> Iterator[RecordedStep]:
        """The stored steps, oldest first. Raises `ConfigError` at one that differs from what was signed."""
        if not self._database.has_table("steps"):
            return
        query = "SELECT step, document, credit, undone FROM steps ORDER BY bytes_so_far"
        for number, document, credit, undone in self._database.query(query):
            try:
                signer, step = verify_document(document, Step)
                parts = [digest_of([credit[start : start + PART_SIZE]]) for start in range(0, len(credit), PART_SIZE)]
                if parts != (step.credit.parts if step.credit else []):
                    raise Rejected("bad_signature")
            except Rejected:
                raise ConfigError(
                    f"The record of step {number:,} has been altered. Restore run.db from a copy."
                ) from None
            samples = json.loads(credit or "{}")
            encoded = base64.b64encode(document).decode()
            digest = digest_of([document])
            yield RecordedStep(step.step, step.closed_at, bool(undone), samples, signer, digest, step.parent, encoded)
