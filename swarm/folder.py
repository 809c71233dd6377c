"""A role's state folder: its lock, its identity, and what it remembers between starts."""

import os
import threading
import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import platformdirs

from swarmpulse.schemas.stored import Memory
from swarmpulse.swarm.addresses import join_line
from swarmpulse.swarm.admission import Invitation
from swarmpulse.swarm.errors import ConfigError
from swarmpulse.swarm.files import load_stored, read_text, write_atomically
from swarmpulse.swarm.identity import Identity, is_rsa_identity
from swarmpulse.swarm.system import require_posix

_MAX_PER_MACHINE = 256
_INVITATION_FILE = "invitation"
_held: "weakref.WeakSet[StateFolder]" = weakref.WeakSet()


class FolderInUse(ConfigError):
    pass


def default_root() -> Path:
    return platformdirs.user_state_path("swarmpulse")


class StateFolder:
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
        give_up = time.monotonic() + patience  # `in_use` holds the lock for an instant
        while not _try_lock(descriptor, exclusive=True):
            if time.monotonic() >= give_up:
                os.close(descriptor)
                raise FolderInUse(f"Another swarmpulse is using {self.path}. End it, or choose another --state_dir.")
            time.sleep(0.05)
        self._lock = descriptor
        _held.add(self)
        return self

    def in_use(self) -> bool:
        try:
            with (self.path / "lock").open("rb") as file:
                return not _try_lock(file.fileno(), exclusive=False)
        except FileNotFoundError:
            return False

    def close(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def recall(self) -> Memory:
        """What is on disk now, which another process may have written."""
        return load_stored(self._memory_file, Memory) if self._memory_file.exists() else Memory()

    def remember(self, **changes: Any) -> None:
        with self._writing:
            memory = self.memory.model_copy(update=changes)
            if memory != self.memory:
                write_atomically(self._memory_file, memory.model_dump_json(indent=2).encode())
                self.memory = memory

    def transport_key_path(self, given: Path | None = None) -> Path:
        return given or Path(self.memory.identity_path or self.path / "identity.key")

    def signing_key_path(self, given: Path | None = None) -> Path:
        path = self.transport_key_path(given)
        return self.path / "identity.key" if is_rsa_identity(path) else path

    def identity(self, given: Path | None = None) -> Identity:
        identity = Identity.load_or_create(self.signing_key_path(given))
        if given is not None:
            self.remember(identity_path=str(given))
        return identity

    def invitation(self, given: Invitation | None, initial_peers: list[str]) -> Invitation | None:
        """The one that is given or else, if we are going back the same way, the one that got us in before."""
        path = self.path / _INVITATION_FILE
        if given is not None or not path.exists():
            return given
        *words, secret = read_text(path, 2**20).split() or [""]
        try:
            return Invitation.parse(secret) if not initial_peers or set(initial_peers) & set(words) else None
        except ValueError as error:
            problem = (
                f"cannot be read: {error}" if "newer" in str(error) else "is damaged. Give your --invitation again"
            )
            raise ConfigError(f"{path} {problem}. It was left as it is.") from None

    def keep_invitation(self, invitation: Invitation | None, initial_peers: list[str]) -> None:
        if invitation is not None:
            line = join_line(initial_peers, "--invitation", invitation.reveal())
            write_atomically(self.path / _INVITATION_FILE, line.encode() + b"\n")


def _numbered(role: str) -> Iterator[Path]:
    return (default_root() / f"{role}-{number}" for number in range(1, _MAX_PER_MACHINE + 1))


def _try_lock(descriptor: int, *, exclusive: bool) -> bool:
    require_posix()
    import fcntl

    try:
        fcntl.flock(descriptor, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _release_in_child() -> None:
    """A forked child shares its parent's lock, and would hold it past the parent's death."""
    for folder in list(_held):
        folder.close()


if os.name == "posix":
    os.register_at_fork(after_in_child=_release_in_child)
