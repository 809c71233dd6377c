"""Whose weights the peers of an all-reduce run end with: those of the highest step, and then of the largest group."""

from collections.abc import Sequence
from typing import NamedTuple


class Mark(NamedTuple):
    """Describes the weights that a peer holds at the end of a run. Marks sort from worst to best."""

    step: int
    group_size: int
    fingerprint: str
    serves: bool

    @property
    def priority(self) -> float:
        """The priority by which hivemind picks whom to download from. It sorts as marks do, and is below `step + 1`."""
        return self.step + 1 - 1 / (self.group_size + 1 + int(self.fingerprint, 16) / 2**64)

    def same_weights(self, other: "Mark") -> bool:
        return (self.step, self.fingerprint) == (other.step, other.fingerprint)


def final_weights(mine: Mark, others: Sequence[Mark]) -> Mark | None:
    """The best mark that can be downloaded. None if there is none, or we are a client more than a step ahead of it."""
    best = max((mark for mark in [mine, *others] if mark.serves), default=None)
    return best if best is not None and best.step >= mine.step - 1 else None
