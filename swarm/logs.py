"""Logging to standard error, through loguru. Importing swarmpulse changes nobody's logging: `setup_logging` does."""

import logging
import os
import sys

from loguru import logger

from swarmpulse.schemas.base import printable

_FORMAT = "<dim>{time:HH:mm:ss}</dim> <level>{level: <7}</level> {message}"
_LIBRARIES = ("hivemind", "transformers", "huggingface_hub", "datasets")
_is_set_up = False


def setup_logging(level: str | None = None) -> None:
    global _is_set_up
    logger.remove()
    logger.add(
        _write,
        level=level or os.environ.get("LOGURU_LEVEL", "INFO"),
        format=_FORMAT,
        colorize=sys.stderr.isatty(),
        backtrace=False,
        diagnose=False,  # tracebacks would print local values, keys among them
    )
    _is_set_up = True


def _write(line: str) -> None:
    sys.stderr.write(line)  # looked up each time, because a live display redirects it


def adopt_library_logs() -> None:
    """Call after importing a library: each installs a handler of its own."""
    if _is_set_up:
        for name in _LIBRARIES:
            library = logging.getLogger(name)
            library.handlers, library.propagate = [_Bridge()], False


class _Bridge(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # hivemind warns, with a traceback, of each hiccup that it then retries. We report the ones that matter.
        chatter = record.name.startswith("hivemind") or record.levelno < logging.WARNING
        level = "DEBUG" if chatter else "ERROR" if record.levelno >= logging.ERROR else "WARNING"
        logger.opt(exception=record.exc_info).log(level, "{}: {}", record.name, printable(record.getMessage().strip()))
