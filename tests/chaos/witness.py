"""Numbers that a role and the campaign share through a mapped file, which outlasts a kill and ignores a full disk."""

import mmap
import time

FIELDS = ("clock", "freezes", "joined", "samples", "longest_call", "went_back", "forged", "step", "step_fell")
_TICKS_PER_SECOND, _TICKS = 10, 600


class Witness:
    def __init__(self, path):
        with open(path, "a+b") as file:
            file.truncate(8 * (len(FIELDS) + 2 * _TICKS))
            self._values = memoryview(mmap.mmap(file.fileno(), 0)).cast("d")

    def __getitem__(self, field):
        return self._values[FIELDS.index(field)]

    def __setitem__(self, field, value):
        self._values[FIELDS.index(field)] = value

    def add_samples(self, count):
        tick = int(time.monotonic() * _TICKS_PER_SECOND)
        place = len(FIELDS) + 2 * (tick % _TICKS)
        self._values[place + 1] = count + (self._values[place + 1] if self._values[place] == tick else 0)
        self._values[place] = tick
        self["samples"] += count

    def samples_of_last(self, seconds):
        """Counted back from its last batch."""
        ticks = self._values[len(FIELDS) :].tolist()
        since = max(ticks[::2]) - seconds * _TICKS_PER_SECOND
        return sum(count for tick, count in zip(ticks[::2], ticks[1::2], strict=True) if tick >= since)
