"""The swarm's time, kept apart from the local wall clock, which may jump at any moment."""

import time

from swarmpulse.swarm.metrics.account import CLOCK_TOLERANCE

# CLOCK_BOOTTIME runs through sleep and cannot be set. Linux's monotonic clock stops while a laptop sleeps.
_STEADY = getattr(time, "CLOCK_BOOTTIME", None) or getattr(time, "CLOCK_MONOTONIC", None)


def _steady() -> float:
    return time.monotonic() if _STEADY is None else time.clock_gettime(_STEADY)


class SwarmClock:
    """A clock that starts from this machine's time, which is checked on joining, and then follows only other nodes."""

    def __init__(self) -> None:
        self._origin = time.time() - _steady()

    def now(self) -> float:
        return self._origin + _steady()

    def align(self, theirs: float, asked_at: float) -> None:
        """Adopt another node's time, read between `asked_at` and now, if ours is off by more than the tolerance."""
        now = self.now()
        if not asked_at - CLOCK_TOLERANCE <= theirs <= now + CLOCK_TOLERANCE:
            self._origin += theirs - (asked_at + now) / 2

    def local_error(self) -> float:
        return time.time() - self.now()
