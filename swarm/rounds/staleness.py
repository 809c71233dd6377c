"""Staleness limits: how many steps old an update may be, and when a peer must stop computing on old weights."""

from typing import NamedTuple

ORDINARY_AGE = 2  # steps of age that always count: one for computing during a transfer, and one for being late
MAX_AGE = 16
OLD_SHARE = 0.25
OVERLAP = 0.5


def is_fresh_enough(age: int, samples: int, old_samples: int, target: int) -> bool:
    """Whether an update that is `age` steps old may join a step that already has `old_samples` past `ORDINARY_AGE`.

    A step's first old update may be twice `OLD_SHARE`, or a slow peer with large batches would never count.
    """
    if age <= ORDINARY_AGE:
        return True
    room = OLD_SHARE * target - old_samples if old_samples else 2 * OLD_SHARE * target
    return age <= MAX_AGE and samples <= room


class PeerPosition(NamedTuple):
    """A peer's progress in the current step, from which `must_wait` decides."""

    steps_behind: int
    pending: int
    """The samples that the peer has computed and not sent."""
    sent: int
    """The samples in the peer's last update, or 0 if its weights have changed since."""
    step_is_full: bool
    room: int | None = None
    """A newcomer's limit on `pending`. With None, the limit is a whole step."""


def must_wait(position: PeerPosition, batch_size: int, target: int) -> bool:
    """Whether another batch on the present weights would be useless, or make the next step too stale."""
    if position.pending >= (target if position.room is None else position.room) or position.steps_behind > ORDINARY_AGE:
        return True
    outdated = position.steps_behind > 0 or position.step_is_full
    return outdated and position.sent > 0 and position.pending + batch_size > OVERLAP * position.sent
