"""Lets open pages fetch a run's last figures before the dashboard exits with its coordinator."""

import asyncio
import math
import time
from typing import Literal

from swarmpulse.peers.coordinator.dashboard_host import LINGERING

_HOLD = 25.0
_TICK = 0.2
_MOST_WAITING = 200


class ClosingNotice:
    """Tells open pages that the dashboard is about to close, by answering a long poll that each keeps open.

    Periodic polling would miss it, because browsers suspend a hidden tab's timers.
    """

    def __init__(self) -> None:
        self.is_due = False
        self._waiting = 0
        self._watched_at = -math.inf

    @property
    def has_visitors(self) -> bool:
        return self._waiting > 0 or time.monotonic() - self._watched_at < LINGERING

    def note_visit(self) -> None:
        self._watched_at = time.monotonic()

    async def wait(self) -> Literal["closing", "open", "crowded"]:
        if self._waiting >= _MOST_WAITING:
            return "crowded"
        self._waiting += 1
        give_up = time.monotonic() + _HOLD
        try:
            while not self.is_due and time.monotonic() < give_up:
                await asyncio.sleep(_TICK)
        finally:
            self._waiting -= 1
            self.note_visit()
        return "closing" if self.is_due else "open"
