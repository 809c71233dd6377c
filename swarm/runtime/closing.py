"""Closing things with log messages, so that a hang at shutdown shows what is hanging."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Protocol, TypeVar

from loguru import logger

_SLOW = 5.0


class Closable(Protocol):
    def close(self) -> object: ...


Thing = TypeVar("Thing", bound=Closable)


@contextlib.contextmanager
def logged_closing(thing: Thing, name: str, *, level: str = "INFO") -> Iterator[Thing]:
    """Like `contextlib.closing`, but it logs before and after, and warns if closing takes more than five seconds."""
    try:
        yield thing
    finally:
        logger.log(level, "Closing {}.", name)
        alarm = threading.Timer(_SLOW, logger.bind(all_ranks=True).warning, ["Still waiting for {} to close.", name])
        alarm.daemon = True
        with contextlib.suppress(RuntimeError):  # Python 3.12 starts no thread once the interpreter is exiting
            alarm.start()
        try:
            thing.close()
        finally:
            alarm.cancel()
        logger.log(level, "Closed {}.", name)


def quietly_closing(thing: Thing, name: str) -> contextlib.AbstractContextManager[Thing]:
    """`logged_closing` at TRACE level, for swarmpulse's own parts: by default only a slow close is logged."""
    return logged_closing(thing, name, level="TRACE")


def before_exit(action: Callable[[], None]) -> None:
    """Run `action` at exit. `atexit` is too late: Python first joins hivemind's threads, which only `action` ends."""
    owner = os.getpid()  # every forked child, a data loader's too, inherits the registration
    threading._register_atexit(lambda: action() if os.getpid() == owner else None)  # type: ignore[attr-defined]
