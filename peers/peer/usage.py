"""The part of a report that says where a peer's time and memory go."""

import time
from collections import deque

from swarmpulse.peers.loop.vitals import Vitals
from swarmpulse.schemas.report import Activity, Usage
from swarmpulse.swarm.runtime.activities import Activities

_REPORTS_IN_WINDOW = 30
_LONGEST_WINDOW = 600.0


class UsageMeter:
    """Measures memory, and each activity's share of the last few minutes. Only one thread's reads may be `periodic`."""

    def __init__(self, activities: Activities, vitals: Vitals) -> None:
        self._activities = activities
        self._vitals = vitals
        self._marks: deque[tuple[float, dict[Activity, float]]] = deque(maxlen=_REPORTS_IN_WINDOW)
        self._marks.append((time.monotonic(), activities.seconds()))

    def read(self, *, periodic: bool) -> tuple[Usage, str | None]:
        """The usage, and the device in use once training has begun: until then the model may not be on it."""
        now = time.monotonic()
        seconds = self._activities.seconds()
        spent = {name: seconds[name] - before for name, before in self._marks[0][1].items()}
        if periodic:
            self._marks.append((now, seconds))
            while now - self._marks[0][0] > _LONGEST_WINDOW:
                self._marks.popleft()
        total = sum(spent.values())
        device, gpu_memory = self._vitals.gpu()
        activity = self._activities.current
        usage = Usage(
            activity=activity,
            memory_bytes=self._vitals.memory(),
            gpu_memory_bytes=gpu_memory,
            gpu_temperature=self._vitals.gpu_temperature,
            **{name: round(each / total, 3) for name, each in spent.items() if total},
        )
        return usage, device if activity else None
