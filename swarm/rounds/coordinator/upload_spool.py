"""Updates on their way in. They wait on disk, so that a coordinator's memory does not grow with their number."""

import asyncio
import contextlib
import secrets
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from swarmpulse.schemas.rounds import UploadPart

MOST_UPLOADS = 1024
_SILENCE = 600.0
_SILENCE_WHEN_FULL = 20.0
_SPARE_DISK = 4  # free space to keep, in updates, so that uploads leave room to write the next step


@dataclass
class Upload:
    """One caller's latest update. It is kept after its verdict, in case the answer was lost."""

    name: str
    size: int
    path: Path
    touched_at: float
    received: int = 0
    verdict: str | None = None
    counted: int = 0
    judged: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def awaits_verdict(self) -> bool:
        return self.received == self.size and self.verdict is None

    def append(self, part: UploadPart, content: bytes) -> bool:
        """Write a part, and return whether it was the last. One out of order is ignored: the reply gives the offset."""
        if self.verdict or part.offset != self.received or not 0 < len(content) <= self.size - self.received:
            return False
        with self.path.open("ab") as file:
            file.truncate(self.received)  # a write that failed may have left a piece
            file.write(content)
        self.received += len(content)
        return self.received == self.size

    def finish(self, verdict: str, counted: int = 0) -> None:
        self.verdict = verdict
        self.counted = counted
        self.judged.set()
        with contextlib.suppress(OSError):
            self.path.unlink()


class UploadSpool:
    """The uploads in progress, as files in `folder`: at most one for each caller, and `MOST_UPLOADS` in all."""

    def __init__(self, folder: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._uploads: dict[str, Upload] = {}

    def find(self, caller: str, part: UploadPart, now: float) -> Upload | None:
        """The upload that this part belongs to, which may be new. None if there is no room for one."""
        upload = self._uploads.get(caller)
        if upload is not None and upload.name != part.upload:
            if upload.awaits_verdict:
                return None
            self._drop(caller)
        if caller not in self._uploads:
            if not self._make_room(part.size, now):
                return None
            self._uploads[caller] = Upload(part.upload, part.size, self._folder / secrets.token_hex(8), now)
        self._uploads[caller].touched_at = now
        return self._uploads[caller]

    def _make_room(self, size: int, now: float) -> bool:
        silence = _SILENCE_WHEN_FULL if len(self._uploads) >= MOST_UPLOADS else _SILENCE
        for caller, upload in list(self._uploads.items()):
            if now - upload.touched_at > silence and not upload.awaits_verdict:
                self._drop(caller)
        to_come = sum(each.size - each.received for each in self._uploads.values() if each.verdict is None)
        return len(self._uploads) < MOST_UPLOADS and shutil.disk_usage(self._folder).free > to_come + _SPARE_DISK * size

    def _drop(self, caller: str) -> None:
        self._uploads.pop(caller).finish("abandoned")
