"""Putting off Python's cycle collector during work that makes many objects and no cycles."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_RARELY = 1_000_003  # allocations between collections. No program would choose this number, so it is known to be ours


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """The setting is the whole process's, so one that another thread has chosen meanwhile stays."""
    usual = gc.get_threshold()
    if usual[0]:  # 0 means never
        gc.set_threshold(_RARELY)
    try:
        yield
    finally:
        if gc.get_threshold()[0] == _RARELY != usual[0]:
            gc.set_threshold(usual[0])
