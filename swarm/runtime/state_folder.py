"""A role's state folder: its lock, and what it remembers between starts."""

import os
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import platformdirs

from swarmpulse.schemas.stored import NodeMemory
from swarmpulse.swarm.runtime.errors import ConfigError
from swarmpulse.swarm.runtime.files import load_stored, write_atomically
from swarmpulse.swarm.runtime.system import require_posix
from swarmpulse.swarm.runtime.waiting import wait_until

_MAX_PER_MACHINE = 256
_held: "weakref.WeakSet[StateFolder]" = weakref.WeakSet()


class FolderInUse(ConfigError):
    """Another process holds the state folder."""


def default_root() -> Path:
    return platformdirs.user_state_path("swarmpulse")


class StateFolder:
    """The folder in which a node keeps its key and its memory. `claim` locks it for one process."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._memory_file = path / "node.json"
        self.memory = self.recall()
        self._writing = threading.Lock()
        self._lock: int | None = None

    @classmethod
    def claim(cls, path: Path | None, role: str) -> Self:
        """Lock `path` or else the role's first free default folder, so that a second peer gets its own identity."""
        require_posix()
        if path is not None:
            return cls(path)._claim(patience=0.5)
        for candidate in _numbered(role):
            try:
                return cls(candidate)._claim(patience=0)
            except FolderInUse:
                continue
        raise ConfigError(f"{_MAX_PER_MACHINE} of these already run here. Name a folder with --state_dir.")

    @classmethod
    def would_use(cls, path: Path | None, role: str) -> Self:
        """The folder that `claim` would take, without taking it."""
        return cls(path or next((each for each in _numbered(role) if not cls(each).in_use()), default_root()))

    def _claim(self, patience: float) -> Self:
        try:
            self.path.mkdir(parents=True, exist_ok=True, mode=0o700)
            descriptor = os.open(self.path / "lock", os.O_RDWR | os.O_CREAT, 0o600)
        except OSError as error:
            raise ConfigError(f"Cannot write to {self.path}: {error.strerror}. Choose another --state_dir.") from None
        # Retry for `patience` seconds, since another process's `in_use` holds the lock for an instant.
        if not wait_until(lambda: _try_lock(descriptor, self.path, exclusive=True), patience):
            os.close(descriptor)
            raise FolderInUse(f"Another swarmpulse is using {self.path}. End it, or choose another --state_dir.")
        self._lock = descriptor
        _held.add(self)
        self.memory = self.recall()  # the last holder may have written it while we waited
        return self

    def in_use(self) -> bool:
        return is_in_use(self.path)

    def disk_id(self) -> str:
        """An ID of this claimed folder on disk. It changes if the folder is copied, or restored from a backup."""
        lock = (self.path / "lock").stat()
        return f"{lock.st_ino}-{lock.st_ctime_ns}"

    def close(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def recall(self) -> NodeMemory:
        """Read the `NodeMemory` from disk afresh, since another process may have written it."""
        return load_stored(self._memory_file, NodeMemory) if self._memory_file.exists() else NodeMemory()

    def remember(self, **changes: Any) -> None:
        with self._writing:
            memory = self.memory.model_copy(update=changes)
            if memory != self.memory:
                write_atomically(self._memory_file, memory.model_dump_json(indent=2).encode())
                self.memory = memory


def is_in_use(folder: Path) -> bool:
    try:
        with (folder / "lock").open("rb") as file:
            return not _try_lock(file.fileno(), folder, exclusive=False)
    except FileNotFoundError:
        return False


def _numbered(role: str) -> Iterator[Path]:
    return (default_root() / f"{role}-{number}" for number in range(1, _MAX_PER_MACHINE + 1))


def _try_lock(descriptor: int, folder: Path, *, exclusive: bool) -> bool:
    require_posix()
    import fcntl

    try:
        fcntl.flock(descriptor, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        raise ConfigError(
            f"Cannot lock {folder}: {error.strerror}. Some network file systems have no locks. "
            "Give a --state_dir on a local disk."
        ) from None
    return True


def _release_in_child() -> None:
    """Close the locks that a forked child inherits, or it would hold them past its parent's death."""
    for folder in list(_held):
        folder.close()


if os.name == "posix":
    os.register_at_fork(after_in_child=_release_in_child)
