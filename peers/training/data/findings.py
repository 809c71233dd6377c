"""What a reading has made of each file, and what it has left out."""

from collections import Counter

from swarmpulse.schemas.text import printable


class Skip(Exception):
    """The row is left out, for this reason."""


class Tally:
    """A count for each reason, and the place of its first row."""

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
    """The readers move `place` along, and note what they find there."""

    def __init__(self) -> None:
        self.place = ""
        self.skipped = Tally()
        """Whole rows."""
        self.dropped = Tally()
        """Parts of rows that are otherwise trained on."""
        self.row_types: dict[str, Counter[str]] = {}
        """For each file."""
        self.unused_columns: dict[str, list[str]] = {}
        """For each file, those of its first usable row."""

    def skip(self, reason: str) -> None:
        self.skipped.add(reason, self.place)

    def drop(self, reason: str) -> None:
        self.dropped.add(reason, self.place)
