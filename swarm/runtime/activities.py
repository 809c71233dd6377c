"""Where a training thread's time goes."""

import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import get_args

from swarmpulse.schemas.report import Activity


class Activities:
    """Times a training loop's activities. Any thread may report one, and each moment counts towards exactly one.

    The loop computes unless it rests or waits. It is transferring only when it waits while its bytes travel.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._active: Counter[Activity] = Counter()
        self._seconds: dict[Activity, float] = dict.fromkeys(get_args(Activity), 0.0)
        self._counted_until: float | None = None

    def begin(self) -> None:
        """Start timing. Nothing counts before the first call, since start-up is none of the four activities."""
        if self._counted_until is None:
            self._counted_until = time.monotonic()

    @property
    def current(self) -> Activity | None:
        if self._counted_until is None:
            return None
        if self._active["resting"]:
            return "resting"
        if self._active["waiting"]:
            return "transferring" if self._active["transferring"] else "waiting"
        return "computing"

    @contextmanager
    def during(self, activity: Activity) -> Iterator[None]:
        self.change(activity, +1)
        try:
            yield
        finally:
            self.change(activity, -1)

    def change(self, activity: Activity, by: int) -> None:
        """Mark an activity's start (`by=1`) or end (`by=-1`), where a `during` block cannot enclose it."""
        with self._lock:
            self._count()
            self._active[activity] += by

    def seconds(self) -> dict[Activity, float]:
        with self._lock:
            self._count()
            return dict(self._seconds)

    def _count(self) -> None:
        if (activity := self.current) is not None and self._counted_until is not None:
            now = time.monotonic()
            self._seconds[activity] += now - self._counted_until
            self._counted_until = now
