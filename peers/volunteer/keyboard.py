"""Single keys from a terminal, without Enter."""

import os
import select
from contextlib import suppress
from typing import Any


def in_foreground(descriptor: int) -> bool:
    """Whether the descriptor is a terminal with this process in its foreground: false after `bg` or `setsid`."""
    with suppress(OSError):
        return os.tcgetpgrp(descriptor) == os.getpgrp()
    return False


class Keyboard:
    """Reads keys without blocking. It reads nothing in the background, where that would suspend the process."""

    def __init__(self) -> None:
        self._saved: list[Any] | None = None

    @property
    def is_ours(self) -> bool:
        return in_foreground(0)

    def pressed(self) -> str:
        """What has been typed since the last call."""
        import termios
        import tty

        with suppress(OSError, termios.error):  # the terminal has closed
            if self.is_ours and (mode := termios.tcgetattr(0))[tty.LFLAG] & termios.ICANON:  # also after Ctrl-Z and fg
                self._saved = self._saved or mode
                tty.setcbreak(0, termios.TCSANOW)
            if self.is_ours and select.select([0], [], [], 0)[0]:
                return os.read(0, 64).decode(errors="replace")
        return ""

    def close(self) -> None:
        import termios

        if self._saved is not None and self.is_ours:
            with suppress(termios.error):
                termios.tcsetattr(0, termios.TCSAFLUSH, self._saved)
