"""The swarm's time, which a laptop's own clock may leave at any moment."""

import time

from swarmpulse.swarm.metrics.account import CLOCK_TOLERANCE

# It runs on through sleep, and no one can set it. Linux's monotonic clock stops while a laptop sleeps.
_STEADY = getattr(time, "CLOCK_BOOTTIME", None) or getattr(time, "CLOCK_MONOTONIC", None)


def _steady() -> float:
    return time.monotonic() if _STEADY is None else time.clock_gettime(_STEADY)


class SwarmClock:
    """It starts from this machine's time, which the join checks, and from then on follows only other nodes."""

    def __init__(self) -> None:
        self._origin = time.time() - _steady()

    def now(self) -> float:
        return self._origin + _steady()

    def align(self, theirs: float, asked_at: float) -> None:
        """`theirs` was read between `asked_at` and now."""
        now = self.now()
        if not asked_at - CLOCK_TOLERANCE <= theirs <= now + CLOCK_TOLERANCE:
            self._origin += theirs - (asked_at + now) / 2

    def local_error(self) -> float:
        return time.time() - self.now()
