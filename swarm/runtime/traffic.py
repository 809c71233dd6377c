"""Counts the bytes of a node's weights, updates and data, and holds them to a volunteer's caps."""

import mmap
import struct
import time

_CELLS = struct.Struct("dd")
_BYTES_IN_A_MEGABIT = 125_000


class Flow:
    """The byte count and rate limit of one direction. Wait `delay` seconds before each part, and `add` it afterwards.

    The count lives in shared memory, since hivemind moves weights in processes that it forks. A lock could die with one
    of those, so there is none, and two parts that end in the same microsecond may count as one.
    """

    def __init__(self, megabits_per_second: float | None = None) -> None:
        self.cap = megabits_per_second
        self.bytes_per_second = megabits_per_second and megabits_per_second * _BYTES_IN_A_MEGABIT
        self._shared = mmap.mmap(-1, _CELLS.size)

    @property
    def total(self) -> int:
        return int(_CELLS.unpack_from(self._shared)[0])

    @property
    def delay(self) -> float:
        free_at: float = _CELLS.unpack_from(self._shared)[1]
        return max(0.0, free_at - time.monotonic())

    def add(self, size: int, began: float = 0.0) -> None:
        total, free_at = _CELLS.unpack_from(self._shared)
        if self.bytes_per_second:
            free_at = max(free_at, began) + size / self.bytes_per_second
        self._shared[:] = _CELLS.pack(total + size, free_at)


class Traffic:
    """A node's upload and download flows, with their caps in Mbit/s."""

    def __init__(self, max_upload: float | None = None, max_download: float | None = None) -> None:
        self.up = Flow(max_upload)
        self.down = Flow(max_download)
