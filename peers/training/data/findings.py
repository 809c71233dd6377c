"""What a pass over the data has found: each file's row types, and what was left out."""

from collections import Counter

from swarmpulse.schemas.text import printable


class Skip(Exception):
    """Raised to leave a row out. The message is the reason, by which skipped rows are counted."""


class ReasonCounts:
    """Counts rows by reason, and remembers where each reason first occurred."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}

    def add(self, reason: str, place: str) -> None:
        self.counts[reason] += 1
        self._first.setdefault(reason, place)

    def __str__(self) -> str:
        kinds = (f"{number:,} {reason} (first in {self._first[reason]})" for reason, number in self.counts.items())
        return printable("; ".join(kinds))


class Findings:
    """A record of one pass over the data. Readers keep `place` at the current file and row, which notes refer to."""

    def __init__(self) -> None:
        self.place = ""
        self.skipped = ReasonCounts()
        """Rows that are left out entirely."""
        self.dropped = ReasonCounts()
        """Parts of rows that are otherwise trained on."""
        self.row_types: dict[str, Counter[str]] = {}
        """The number of rows of each type, by file name."""
        self.unused_columns: dict[str, list[str]] = {}
        """The ignored columns of each file's first usable row, by file name."""

    def skip(self, reason: str) -> None:
        self.skipped.add(reason, self.place)

    def drop(self, reason: str) -> None:
        self.dropped.add(reason, self.place)
