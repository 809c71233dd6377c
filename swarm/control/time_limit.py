"""One process's own time limit."""

import math
from collections import deque

_MOST_FOR_SAVING = 600.0
_REMEMBERED_STEPS = 16


def default_pre_terminate_time(time_limit: float) -> float:
    return min(_MOST_FOR_SAVING, time_limit / 10)


class TimeLimit:
    """Says whether another step fits before `stop_time`. The rest, until `end_time`, is for saving and leaving."""

    def __init__(self, stop_time: float, end_time: float = math.inf) -> None:
        self.stop_time = stop_time
        self.end_time = end_time
        self._steps: deque[float] = deque(maxlen=_REMEMBERED_STEPS)

    def note_step(self, seconds: float) -> None:
        self._steps.append(seconds)

    def has_room(self, now: float) -> bool:
        """Whether another step fits, if it is as long as the longest recent one."""
        return now + max(self._steps, default=0.0) < self.stop_time
