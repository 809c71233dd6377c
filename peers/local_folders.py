"""The state folders on this machine: what each holds, and removing one."""

import shutil
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from loguru import logger

from swarmpulse.peers.coordinator.store.database import FILE_NAME
from swarmpulse.peers.coordinator.store.run_store import RunStore
from swarmpulse.peers.peer.pause_switch import SWITCH_FILES
from swarmpulse.schemas.stored import CHECKPOINT_INFO_FILE, CheckpointInfo
from swarmpulse.schemas.text import printable
from swarmpulse.swarm.runtime.errors import ConfigError, SwarmpulseError
from swarmpulse.swarm.runtime.files import load_stored
from swarmpulse.swarm.runtime.options import suggest
from swarmpulse.swarm.runtime.state_folder import default_root, is_in_use

# Removal deletes only the names below, because users may keep files of their own in a state folder.
_OUR_FILES = (
    "identity.key",
    "join_line",
    "node.json",
    "invitation",
    "lock",
    *SWITCH_FILES,
    *(FILE_NAME + end for end in ("", "-wal", "-shm", "-journal")),
)
_OUR_FOLDERS = ("steps", ".steps", "downloads", "dealt", "mirror", "served")
_OUR_CHECKPOINTS = ("step-*-*", "best-*-*", "latest", "final", "best", "undone")
_RANDOM = "[a-z0-9_]" * 8  # what `tempfile` adds to a prefix
_LINK_DRAFTS = (".latest", ".final", ".best", ".latest-copied", ".final-copied", ".best-copied")
# What a killed process leaves, in the state folder and in its `checkpoints`.
_TEMPORARY = (".hand-over-*", ".publish-*", *(f".{name}.{_RANDOM}" for name in _OUR_FILES))
_TEMPORARY_CHECKPOINTS = (".draft-*", ".evaluated-*", *_LINK_DRAFTS)
_PEER_CHECKPOINTS = "*-" + "[0-9a-f]" * 8  # the run's ID and instance
_PEER_DRAFT = f"step-[0-9]*-{_RANDOM}"


class LocalFolder(NamedTuple):
    name: str
    role: str
    state: str
    result: str
    size_bytes: int
    path: Path


def list_folders(place: Path | None) -> list[LocalFolder]:
    root = place or default_root()
    candidates = [root, *sorted(root.glob("runs/*")), *sorted(root.glob("*"))]
    marks = ("identity.key", "node.json", FILE_NAME)
    return [_describe(path) for path in candidates if any((path / mark).is_file() for mark in marks)]


def find_idle_folder(folders: list[LocalFolder], name: str) -> LocalFolder:
    found = [each for each in folders if name in (each.name, str(each.path))]
    if len(found) != 1:
        choices = [str(each.path) for each in found] or [each.name for each in folders]
        problem = "Several folders are" if found else "No run or peer is"
        raise ConfigError(printable(f"{problem} called {name}. {suggest(name, choices) if choices else ''}".strip()))
    if is_in_use(found[0].path):
        raise ConfigError(f"{name} is in use. End its process first.")
    return found[0]


def remove_folder(path: Path) -> None:
    checkpoints = path / "checkpoints"
    of_peer = {each.parent.parent for each in checkpoints.glob(f"*/latest/{CHECKPOINT_INFO_FILE}")}
    kept = _matching(checkpoints, _OUR_CHECKPOINTS) if (path / FILE_NAME).exists() else []
    temporary = _matching(path, _TEMPORARY) + _matching(checkpoints, _TEMPORARY_CHECKPOINTS)
    # A peer that was killed in its first save has a draft, and no `latest`.
    unfinished = {draft.parent for draft in checkpoints.glob(f"{_PEER_CHECKPOINTS}/{_PEER_DRAFT}")} - of_peer
    for folder in unfinished:
        temporary += _matching(folder, (_PEER_DRAFT, *_LINK_DRAFTS))
    try:
        for each in *of_peer, *kept, *temporary, *(path / name for name in (*_OUR_FOLDERS, *_OUR_FILES)):
            if each.is_dir() and not each.is_symlink():
                shutil.rmtree(each)
            each.unlink(missing_ok=True)
    except OSError as error:
        raise SwarmpulseError(f"Cannot remove {error.filename}: {error.strerror}.") from None
    for folder in *unfinished, checkpoints, path:
        with suppress(OSError):
            folder.rmdir()
    if path.exists():
        logger.info("{} stays, for the files in it that are not swarmpulse's.", path)


def _matching(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    """The folder's entries with such names. Unlike `glob` with a plain name, it finds broken links too."""
    return [each for each in folder.glob("*") if any(map(each.match, patterns))]


def _describe(path: Path) -> LocalFolder:
    size = 0
    for file in path.rglob("*"):
        with suppress(OSError):  # a live run removes files
            size += file.lstat().st_size
    named = next((each for each in ("bootstrap", "operator") if path.name.startswith(each)), "peer")
    role = "run" if (path / FILE_NAME).exists() else named
    try:
        state, result = _of_run(path) if role == "run" else _of_peer(path)
    except ConfigError as error:
        state, result = "unreadable", str(error)
    return LocalFolder(path.name, role, state, result, size, path)


def _of_run(path: Path) -> tuple[str, str]:
    with closing(RunStore(path, None)) as store:
        status = store.status()
    is_down = status.state in ("running", "paused") and not status.coordinator_alive
    facts = [f"step {status.step:,}" if status.step else "no step yet"]
    if status.held_out:
        facts.append(f"best held-out loss {status.held_out.best_loss:.4g}")
    elif status.loss is not None:
        facts.append(f"loss {status.loss:.4g}")
    return "coordinator down" if is_down else status.state, ", ".join(filter(None, [*facts, status.reason]))


def _of_peer(path: Path) -> tuple[str, str]:
    saved = [
        load_stored(file, CheckpointInfo) for file in sorted(path.glob(f"checkpoints/*/latest/{CHECKPOINT_INFO_FILE}"))
    ]
    result = "; ".join(f"{each.run_id} at step {each.step:,}" for each in saved)
    return "running" if is_in_use(path) else "idle", result or "no checkpoint"
