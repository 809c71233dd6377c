"""The copies of the model in a coordinator's `checkpoints` folder. Only a rollback moves `latest` back."""

import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from swarmpulse.schemas.stored import CHAIN_STATE_FILE, CHECKPOINT_INFO_FILE, CheckpointInfo
from swarmpulse.swarm.runtime.files import flush_to_disk, load_stored, point_link

KEPT = 3
CHAIN_FOLDER = "steps"
_ASKED_FILE = ".asked"


class KeptModels:
    """Installs and prunes the coordinator's copies of the model. A copy appears whole or not at all."""

    def __init__(self, state_dir: Path) -> None:
        self.folder = state_dir / "checkpoints"
        self.latest = self.folder / "latest"

    @property
    def furthest_step(self) -> int | None:
        return max(map(step_of, self._copies()), default=None)

    @contextmanager
    def draft(self, kind: str = "draft") -> Iterator[Path]:
        """An empty folder to fill and install. Each thread needs its own `kind`."""
        self.folder.mkdir(exist_ok=True)
        for leftover in self.folder.glob(f".{kind}-*"):  # left by a coordinator that was killed
            shutil.rmtree(leftover, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix=f".{kind}-", dir=self.folder) as temporary:
            draft = Path(temporary, "model")
            draft.mkdir()
            yield draft

    def install(self, draft: Path, info: CheckpointInfo, *, final: bool) -> Path:
        """Keep `draft` and prune old copies. Returns the copy of the highest step: another if the run has gone back."""
        newest = self._finish(draft, info, "step")
        copies = sorted(self._copies(), key=lambda copy: (step_of(copy), copy == newest, _time_of(copy)))
        point_link(self.latest, copies[-1])
        if final:
            self.mark_final()
        asked = [each for each in copies if (each / _ASKED_FILE).exists()][-KEPT:]
        for old in copies[:-KEPT]:
            if old not in asked and old.name not in (newest.name, (self.folder / "final").resolve().name):
                shutil.rmtree(old, ignore_errors=True)
        return copies[-1]

    def install_best(self, draft: Path, info: CheckpointInfo) -> None:
        best = self._finish(draft, info, "best")
        point_link(self.folder / "best", best)
        for old in set(self.folder.glob("best-*")) - {best}:
            shutil.rmtree(old, ignore_errors=True)

    def mark_asked(self) -> None:
        """Mark `latest` as explicitly requested, so that routine copies do not push it out."""
        (self.latest / _ASKED_FILE).touch()

    def resumable(self) -> dict[int, Path]:
        """The copies that a sparse run can go back to, by step."""
        copies = [*self.folder.glob("best-*-*"), *self._copies()]
        return {step_of(each): each for each in copies if (each / CHAIN_STATE_FILE).exists()}

    def files_up_to(self, step: int, name: str) -> list[Path]:
        """The file `name` in each copy up to `step` that has it, highest step first."""
        copies = sorted((each for each in self._copies() if step_of(each) <= step), key=_rank, reverse=True)
        return [each / name for each in copies if (each / name).exists()]

    def undo_after(self, step: int) -> None:
        """Remove the copies beyond `step`. The highest stays as `undone`, in case the rollback was a mistake."""
        later = sorted((each for each in self._copies() if step_of(each) > step), key=_rank)
        if later:
            shutil.rmtree(self.folder / "undone", ignore_errors=True)
            later.pop().rename(self.folder / "undone")
        for old in [*later, *(each for each in self.folder.glob("best-*-*") if step_of(each) > step)]:
            shutil.rmtree(old, ignore_errors=True)
        for link in self.folder / "best", self.folder / "final":
            if not link.exists():
                link.unlink(missing_ok=True)
            elif not link.is_symlink() and load_stored(link / CHECKPOINT_INFO_FILE, CheckpointInfo).step > step:
                shutil.rmtree(link)  # copying the state folder has turned the link into a folder

    def mark_final(self) -> None:
        """Point `final` at the latest copy. In a state folder that was copied, `latest` may no longer be a link."""
        newest = self.latest.resolve() if self.latest.is_symlink() else max(self._copies(), key=_rank)
        point_link(self.folder / "final", newest)

    def _finish(self, draft: Path, info: CheckpointInfo, kind: str) -> Path:
        (draft / CHECKPOINT_INFO_FILE).write_text(info.model_dump_json())
        for path in [*draft.iterdir(), draft]:
            flush_to_disk(path)
        return draft.rename(self.folder / f"{kind}-{info.step}-{time.time_ns() // 10**6}")

    def _copies(self) -> list[Path]:
        return [path for path in self.folder.glob("step-*-*") if path.name.replace("-", "")[4:].isdigit()]


def step_of(copy: Path) -> int:
    return int(copy.name.split("-")[1])


def _rank(copy: Path) -> tuple[int, int]:
    return step_of(copy), _time_of(copy)


def _time_of(copy: Path) -> int:
    return int(copy.name.split("-")[2])
