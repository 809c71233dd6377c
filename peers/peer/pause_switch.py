"""A volunteer's own pause, kept as the name of a file in the peer's state folder so that any process can flip it."""

from contextlib import suppress
from pathlib import Path

from swarmpulse.swarm.runtime.errors import ConfigError
from swarmpulse.swarm.runtime.state_folder import default_root, is_in_use
from swarmpulse.swarm.runtime.worker import Worker

OWN_PAUSE = "paused by its volunteer"
SWITCH_FILES = _RUNNING, _PAUSED = "peer.running", "peer.paused"
_PERIOD = 0.5


class PauseSwitch:
    """Polls the switch file for a running peer. Each start begins unpaused."""

    def __init__(self, folder: Path) -> None:
        self.is_paused = False
        self._folder = folder
        self._remove()
        with suppress(OSError):  # a full disk costs only the switch
            (folder / _RUNNING).touch()
        self._worker = Worker("pause switch", self._poll)
        self._worker.start(after=_PERIOD)

    def close(self) -> None:
        self._worker.close()
        self._remove()

    def _poll(self) -> float:
        self.is_paused = is_paused(self._folder)
        return _PERIOD

    def _remove(self) -> None:
        for name in SWITCH_FILES:
            with suppress(OSError):
                (self._folder / name).unlink()


def is_paused(folder: Path) -> bool:
    return (folder / _PAUSED).exists()


def running_peers(state_dir: Path | None) -> list[Path]:
    """The folders of running peers: `state_dir` if given, or else those in the default place."""
    folders = [state_dir] if state_dir else sorted(default_root().glob("peer-*"))
    return [each for each in folders if any((each / name).exists() for name in SWITCH_FILES) and is_in_use(each)]


def flip(folder: Path, *, paused: bool) -> bool:
    """Pause or resume the peer in `folder`, and return whether that changed anything."""
    old, new = SWITCH_FILES if paused else reversed(SWITCH_FILES)
    try:
        (folder / old).rename(folder / new)
    except FileNotFoundError:
        return False
    except OSError as error:
        raise ConfigError(f"Cannot write to {folder}: {error.strerror}. Run this as the peer's own user.") from None
    return True
