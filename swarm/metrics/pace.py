"""How fast a counter grows."""

from collections import deque
from itertools import pairwise

_MIN_MARKS = 4  # steps slower than the horizon still give a rate
_MARKS_PER_HORIZON = 64
_GAPS_COVERED = 6
_MOST_HORIZONS = 10


class Pace:
    """The rate over the last `horizon` seconds of work, gaps such as averaging included.

    It is measured from one advance of the counter to another, so it does not sag during a slow step. Where
    work comes in bursts it looks further back, or the rate would swing with each burst.
    """

    def __init__(self, horizon: float) -> None:
        self.horizon = horizon
        self._marks: deque[tuple[float, int]] = deque()
        self._longest_gap = 0.0

    def reset(self) -> None:
        self._marks.clear()
        self._longest_gap = 0.0

    def observe(self, total: int, now: float) -> None:
        marks = self._marks
        if marks and total == marks[-1][1]:
            return
        if marks and total < marks[-1][1]:
            self.reset()
        self._longest_gap = max(self._longest_gap, now - marks[-1][0] if marks else 0.0)
        if len(marks) >= 2 and marks[-1][0] - marks[-2][0] < self.horizon / _MARKS_PER_HORIZON:
            marks[-1] = now, total
            return
        marks.append((now, total))
        reach = max(self.horizon, min(_GAPS_COVERED * self._longest_gap, _MOST_HORIZONS * self.horizon))
        while len(marks) > _MIN_MARKS and marks[1][0] <= now - reach:
            dropped, _ = marks.popleft()
            if marks[0][0] - dropped >= self._longest_gap:
                self._longest_gap = max(later[0] - earlier[0] for earlier, later in pairwise(marks))

    def per_second(self, now: float) -> float | None:
        """The rate. None before two advances, and when the counter has stood still for much longer than usual."""
        if len(self._marks) < 2:
            return None
        (first_time, first) = self._marks[0]
        (last_time, last) = self._marks[-1]
        longest_gap = max(later[0] - earlier[0] for earlier, later in pairwise(self._marks))
        if last_time <= first_time or now - last_time > max(self.horizon, 3 * longest_gap):
            return None
        return float(f"{(last - first) / (last_time - first_time):.6g}")  # more digits would only lengthen reports
