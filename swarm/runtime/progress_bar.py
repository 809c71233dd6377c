"""Showing a download: as a bar on a terminal, and otherwise as a line of the log now and then."""

import io
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from loguru import logger
from tqdm import tqdm

_BAR_DELAY = 1.0
LOG_PERIOD = 10.0
_displays: list[Callable[[str], None]] = []


def format_size(size: float) -> str:
    return tqdm.format_sizeof(size, "B")


@contextmanager
def showing_progress_through(display: Callable[[str], None]) -> Iterator[None]:
    """Within the block, send progress to `display` instead of drawing bars, for a program that owns the terminal."""
    _displays.append(display)
    try:
        yield
    finally:
        _displays.remove(display)


def library_bar(what: str) -> "type[tqdm[Any]] | None":
    """A tqdm class that sends a library's download progress to the active displays. None if there are none."""

    class Bar(tqdm):  # type: ignore[type-arg]
        def __init__(self, *args: Any, **options: Any) -> None:
            options.pop("name", None)  # the hub's own keyword
            options.update(file=io.StringIO(), disable=False)
            super().__init__(*args, **options)

        def display(self, *_: Any, **__: Any) -> None:
            if self.unit == "B" and self.total:
                _show(what, self.n, self.total)

    return Bar if _displays else None


def _show(what: str, done: float, total: float) -> None:
    for display in _displays:
        display(f"{what}: {format_size(done)} of {format_size(total)}.")


@contextmanager
def progress_bar(what: str, total: int) -> Iterator[Callable[[int], None]]:
    """Show the progress of a download of `total` bytes. Yields a function to call with each part's size."""
    done = 0
    logged_at = time.monotonic()

    def advance(size: int) -> None:
        nonlocal done, logged_at
        done += size
        bar.update(size)
        _show(what, done, total)
        if bar.disable and time.monotonic() - logged_at >= LOG_PERIOD:
            logged_at = time.monotonic()
            logger.info("{}: {} of {}.", what, format_size(done), format_size(total))

    hidden = True if _displays else None  # with None, tqdm hides the bar unless there is a terminal
    with tqdm(desc=what, total=total, unit="B", unit_scale=True, delay=_BAR_DELAY, leave=False, disable=hidden) as bar:
        yield advance
