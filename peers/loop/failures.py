"""Turns an exception that has ended a loop into a failure report for the swarm."""

import re
import sys

from swarmpulse.swarm.control.orders import Halt
from swarmpulse.swarm.runtime.errors import gist

# Both are removed from the message: a path may name its user, and a URL may hold a token.
_FOLDERS = re.compile(r"(?<![\w.])(?:~|[A-Za-z]:)?(?:[/\\][^/\\'\"]*[^/\\'\"\s])+[/\\]")
_URLS = re.compile(r"\w+://[^\s'\"]+")


def failure_of(error: Exception) -> Halt:
    message = _FOLDERS.sub("", _URLS.sub("a URL", gist(error))) if str(error) else None
    return Halt("failed", f"training raised {type(error).__name__}", detail=message)


def uncaught_exception() -> BaseException | None:
    """At exit, the exception that is ending the program. None in an interactive session, which outlives its errors."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
