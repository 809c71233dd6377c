"""How old a gradient may be in a sparse run: for the coordinator that takes it, and for the peer that computes it."""

from typing import NamedTuple

ORDINARY_AGE = 2  # one step for the work that overlaps a transfer, and one for being late
MAX_AGE = 16
OLD_SHARE = 0.25
OVERLAP = 0.5


def is_fresh_enough(age: int, samples: int, old_samples: int, target: int) -> bool:
    """Whether a step that holds `old_samples` of more than ordinary age may take this update too.

    One old update may be twice the share, or a slow peer with large batches would never count.
    """
    if age <= ORDINARY_AGE:
        return True
    room = OLD_SHARE * target - old_samples if old_samples else 2 * OLD_SHARE * target
    return age <= MAX_AGE and samples <= room


class PeerPosition(NamedTuple):
    """Where a peer stands in a round."""

    steps_behind: int
    pending: int
    """The samples that it has computed and not sent."""
    sent: int
    """The samples of the update that it has sent since its weights last changed."""
    step_is_full: bool
    room: int | None = None
    """The most that it should have pending, if that is less than a step."""


def must_wait(position: PeerPosition, batch_size: int, target: int) -> bool:
    """Whether another batch on the present weights would be useless, or make the next step too stale."""
    if position.pending >= (target if position.room is None else position.room) or position.steps_behind > ORDINARY_AGE:
        return True
    outdated = position.steps_behind > 0 or position.step_is_full
    return outdated and position.sent > 0 and position.pending + batch_size > OVERLAP * position.sent
