"""Logging through loguru. Importing swarmpulse changes nobody's logging: `setup_logging` does."""

import logging
import os
import platform
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from loguru import logger

from swarmpulse.schemas.text import printable
from swarmpulse.swarm.runtime.errors import ConfigError
from swarmpulse.swarm.runtime.rank import rank

if TYPE_CHECKING:
    from loguru import Message, Record

ROTATE_AT = 100 * 10**6
_OLD_FILES = 9
_COMMAND_FORMAT = "<dim>{time:HH:mm:ss}</dim> <level>{level: <7}</level> {message}"
_FULL_FORMAT = (
    "<dim>{time:YYYY-MM-DD HH:mm:ss.SSS}</dim> <level>{level: <7}</level> "
    "<dim>{extra[node]} rank {extra[rank]}</dim> <cyan>{extra[place]}</cyan> {message}"
)
_LIBRARIES = ("hivemind", "transformers", "huggingface_hub", "datasets")
_SAFE: dict[str, Any] = {"backtrace": False, "diagnose": False}  # or tracebacks print local values, keys among them
_bridge: logging.Handler | None = None
_diversions: list[Callable[[str], None]] = []


def setup_logging(level: str | None = None, file: str | os.PathLike[str] | None = None) -> None:
    """Send loguru's, hivemind's and transformers' logs to standard error, and to `file` if given.

    Only rank 0 logs, except through `logger.bind(all_ranks=True)`. `level` defaults to LOGURU_LEVEL, then to INFO.
    """
    import transformers

    level = _checked(level)
    file_sink = None if file is None else _shared_file(Path(file))
    _start(level, _FULL_FORMAT, _Bridge(hush=False))
    if file_sink is not None:
        logger.add(file_sink, level=level, format=_FULL_FORMAT, filter=_for_this_rank, colorize=False, **_SAFE)
    transformers.logging.set_verbosity(logging.INFO if rank() == 0 else logging.ERROR)
    if sys.platform != "win32":
        import_module("swarmpulse.swarm.dht")  # hivemind installs its handler at import, so that must come first
    adopt_library_logs()


def setup_command_logging() -> None:
    _start(_checked(None), _COMMAND_FORMAT, _Bridge(hush=True))


@contextmanager
def diverting_routine_lines(take: Callable[[str], None]) -> Iterator[None]:
    """Within the block, send log messages to `take`, except the repetitive ones that are bound as `periodic`.

    Only warnings, errors and messages bound as `lasting` are still printed.
    """
    _diversions.append(take)
    try:
        yield
    finally:
        _diversions.remove(take)


def adopt_library_logs() -> None:
    """Route the libraries' logs through loguru. Call it after importing one, as each installs its own handler."""
    if _bridge is not None:
        for name in _LIBRARIES:
            library = logging.getLogger(name)
            library.handlers = [_bridge]
            library.propagate = False


def _checked(level: str | None) -> str:
    level = (level or os.environ.get("LOGURU_LEVEL") or "INFO").upper()
    try:
        return logger.level(level).name
    except ValueError:
        raise ConfigError(f"{level!r:.40} is not a log level. Choose TRACE, DEBUG, INFO, WARNING or ERROR.") from None


def _start(level: str, layout: str, bridge: logging.Handler) -> None:
    global _bridge
    _bridge = bridge
    logger.remove()
    logger.add(_write, level=level, format=layout, filter=_for_this_rank, colorize=sys.stderr.isatty(), **_SAFE)


def _shared_file(path: Path) -> logging.Handler:
    """A rotating log file that torchrun's ranks can share. loguru's own is safe only among one process's children."""
    from concurrent_log_handler import ConcurrentRotatingFileHandler

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    except OSError as error:
        raise ConfigError(f"Cannot write the log file {path}: {error.strerror}. Choose another path.") from None
    return ConcurrentRotatingFileHandler(path.absolute(), maxBytes=ROTATE_AT, backupCount=_OLD_FILES, encoding="utf-8")


def _for_this_rank(record: "Record") -> bool:
    extra = record["extra"]
    path, line, function = extra.get("origin") or (record["file"].path, record["line"], record["function"])
    extra.update(node=platform.node(), rank=rank(), place=f"{_relative(path)}:{line}:{function}")
    return bool(extra["rank"] == 0 or extra.get("all_ranks"))


@lru_cache(maxsize=1024)
def _relative(path: str) -> str:
    """The shortest form of `path` relative to the working folder or to a folder on `sys.path`."""
    file = Path(path).absolute()
    roots = [Path(root).absolute() for root in ("", *sys.path)]
    return min((str(file.relative_to(root)) for root in roots if file.is_relative_to(root)), key=len, default=path)


def _write(line: "Message") -> None:
    extra = line.record["extra"]
    if not extra.get("periodic"):
        for take in _diversions:
            take(line.record["message"])
    if _diversions and line.record["level"].no < logging.WARNING and not extra.get("lasting"):
        return
    # tqdm lifts its bars out of the way. rich does so by replacing sys.stderr, which is why it is looked up each time.
    if tqdm := getattr(sys.modules.get("tqdm"), "tqdm", None):
        tqdm.write(line, file=sys.stderr, end="", nolock=True)  # a forked child could inherit its lock while held
    else:
        sys.stderr.write(line)


class _Bridge(logging.Handler):
    """Forwards `logging` to loguru. Commands `hush` INFO and hivemind, which warns of every retry, down to DEBUG."""

    def __init__(self, *, hush: bool) -> None:
        super().__init__()
        self._hush = hush

    def emit(self, record: logging.LogRecord) -> None:
        level = ("DEBUG", "DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL")[min(record.levelno // 10, 5)]
        if self._hush and (record.name.startswith("hivemind") or record.levelno < logging.WARNING):
            level = "DEBUG"
        try:
            text = record.getMessage().strip()
        except (TypeError, ValueError, KeyError):  # a library's malformed call must not end training
            text = f"{record.msg} {record.args}"
        if record.name.startswith("hivemind"):  # it quotes other peers
            text = printable(text)
        origin = record.pathname, record.lineno, record.funcName
        logger.bind(origin=origin).opt(exception=record.exc_info).log(level, "{}", text)
