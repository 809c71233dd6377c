"""Whose weights the peers of an all-reduce run end with: those of the highest step, and then of the largest group."""

from collections.abc import Sequence
from typing import NamedTuple


class Mark(NamedTuple):
    """What a peer ends with."""

    step: int
    group_size: int
    fingerprint: str
    serves: bool

    @property
    def priority(self) -> float:
        """hivemind downloads from the highest priority. This one orders as marks do, and is below the next step."""
        return self.step + 1 - 1 / (self.group_size + 1 + int(self.fingerprint, 16) / 2**64)

    def same_weights(self, other: "Mark") -> bool:
        return (self.step, self.fingerprint) == (other.step, other.fingerprint)


def final_weights(mine: Mark, others: Sequence[Mark]) -> Mark | None:
    """The weights to end with. None for a client that cannot send its own, and must not trade them for far earlier."""
    best = max((mark for mark in [mine, *others] if mark.serves), default=None)
    return best if best is not None and best.step >= mine.step - 1 else None
