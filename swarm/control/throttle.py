"""When a volunteer's machine must rest."""

import re
from typing import NamedTuple

COOLING = 10.0  # how far below the pause threshold training resumes, unless that is given


class Thermostat:
    """Pauses above one temperature and resumes at a lower one, so a GPU at the limit does not flip at every reading."""

    def __init__(self, pause_above: float, resume_at: float | None = None) -> None:
        self.pause_above = pause_above
        self.resume_at = pause_above - COOLING if resume_at is None else resume_at
        self.too_hot = False

    def read(self, celsius: float | None) -> bool:
        """Whether to pause. An unknown temperature never pauses, or a lost sensor would end training for good."""
        self.too_hot = celsius is not None and celsius > (self.resume_at if self.too_hot else self.pause_above)
        return self.too_hot


class ActiveHours(NamedTuple):
    """The daily span in which to train, in minutes since local midnight. It may cross midnight."""

    start: int
    end: int

    @classmethod
    def parse(cls, text: object) -> "ActiveHours":
        clock = r"\s*([01]?\d|2[0-4])(?:[:.]([0-5]\d))?\s*"
        if found := re.fullmatch(f"{clock}[-\u2013]{clock}", str(text)[:64]):
            hour, minute, end_hour, end_minute = (int(part or 0) for part in found.groups())
            start = 60 * hour + minute if (hour, minute) != (24, 0) else 0
            end = 60 * end_hour + end_minute
            if start != end and max(start, end) <= 24 * 60:
                return cls(start, end)
        raise ValueError(f"{text!r:.40} is not a span of the day; write it like 22:00-07:00")

    def include(self, minute: int) -> bool:
        return self.start <= minute < self.end if self.start < self.end else not self.end <= minute < self.start

    def __str__(self) -> str:
        return "-".join(f"{minute // 60:02}:{minute % 60:02}" for minute in self)


def rest_after(busy_seconds: float, duty_cycle: float) -> float:
    return max(0.0, busy_seconds) * (1 - duty_cycle) / duty_cycle
