"""Turns the first Ctrl-C, SIGTERM or SIGUSR1 into an orderly stop."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from swarmpulse.swarm.control.orders import EXIT_CODES, Halt

INTERRUPTED = Halt("interrupted", "interrupted by Ctrl-C")
_HALTS: dict[int, Halt] = {
    signal.SIGINT: INTERRUPTED,
    signal.SIGTERM: Halt("terminated", "asked to end by SIGTERM"),
}
_listeners: list[Callable[[Halt], None]] = []
_replaced: dict[int, Any] = {}

if os.name == "posix":
    _HALTS[signal.SIGUSR1] = Halt("timeout", "the scheduler warned of its time limit with SIGUSR1")
    # A forked child, such as a data loader's worker, must react to signals as if we were not here.
    os.register_at_fork(after_in_child=_listeners.clear)


@contextlib.contextmanager
def halting_on_signals(halt: Callable[[Halt], None]) -> Iterator[None]:
    """In the block, signals call `halt`, unless the program handles them. A second Ctrl-C has its usual effect."""
    if threading.current_thread() is threading.main_thread():
        for number in _HALTS:
            if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                _replaced[number] = signal.signal(number, _handle)
    _listeners.append(halt)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):
            _listeners.remove(halt)
        if not _listeners and threading.current_thread() is threading.main_thread():
            for number, handler in _replaced.items():
                if signal.getsignal(number) is _handle:
                    signal.signal(number, handler)


@contextlib.contextmanager
def sigterm_taken_over() -> Iterator[None]:
    """In the block, replace Lightning's SIGTERM handler, which ends `fit` as a success and without a checkpoint."""
    if not _listeners or threading.current_thread() is not threading.main_thread():
        yield
        return
    _replaced.setdefault(signal.SIGTERM, signal.SIG_DFL)
    ours = partial(_handle)  # not `_handle` itself, which Lightning may have put back by the end
    theirs = signal.signal(signal.SIGTERM, ours)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGTERM) is ours:
            signal.signal(signal.SIGTERM, theirs)


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """In the block, a signal raises `SystemExit` at once, so cleanup runs, instead of waiting for the next step."""

    def leave(halt: Halt) -> None:
        raise SystemExit(EXIT_CODES[halt.ending])

    _listeners.append(leave)
    try:
        yield
    finally:
        _listeners.remove(leave)


def exit_on_second_interrupt(first: Callable[[], None]) -> None:
    """Make a second Ctrl-C call `first` and exit hard: hivemind swallows KeyboardInterrupt. Our children clean up."""

    def leave(*_: object) -> None:
        first()
        os._exit(EXIT_CODES["interrupted"])

    if signal.SIGINT in _replaced:
        _replaced[signal.SIGINT] = leave


def _handle(number: int, frame: object) -> None:
    if (
        _listeners
        and os.name == "posix"
        and "torch.utils.data" in getattr(signal.getsignal(signal.SIGCHLD), "__module__", "")
    ):
        # The signal may have killed the loader's workers too, and PyTorch would raise in the middle of this step.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if number == signal.SIGINT or not _listeners:
        signal.signal(number, _replaced[number])
    if not _listeners:
        signal.raise_signal(number)
    for halt in _listeners:
        halt(_HALTS[number])
