"""Publishes each checkpoint that a coordinator keeps, in a process of its own."""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import IO

from loguru import logger

from swarmpulse.schemas.text import printable


class HubUploads:
    """Uploads checkpoints one at a time, for the refresh thread. Of those kept meanwhile, only the newest goes next."""

    def __init__(self, state_dir: Path, repo: str | None) -> None:
        self._state_dir = state_dir
        self._repo = repo
        self._models_seen = 0
        self._upload: tuple[subprocess.Popen[bytes], IO[bytes]] | None = None

    @property
    def is_busy(self) -> bool:
        return self._upload is not None

    def review(self, models_kept: int, *, has_ended: bool) -> None:
        """Start an upload if one is due. Until the run ends they are provisional: each replaces the one before."""
        if self._upload is not None and self._upload[0].poll() is not None:
            self._log_result(*self._upload)
            self._upload = None
        if self._repo is not None and self._upload is None and models_kept > self._models_seen:
            self._models_seen = models_kept
            output = tempfile.TemporaryFile(dir=self._state_dir)  # noqa: SIM115 (it lasts as long as the upload)
            command = ["-P", "-m", "swarmpulse", "publish", "--state_dir", str(self._state_dir), "--repo", self._repo]
            command += [] if has_ended else ["--checkpoint", "latest", "--provisional"]
            process = subprocess.Popen(
                [sys.executable, *command], stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
            self._upload = process, output

    def close(self) -> None:
        if self._upload is not None:
            process, output = self._upload
            with output:
                process.terminate()
                process.wait()

    def _log_result(self, process: "subprocess.Popen[bytes]", output: IO[bytes]) -> None:
        with output:
            output.seek(0)
            last_line = printable(output.read().decode(errors="replace").strip().rpartition("\n")[2])
        if process.returncode:
            logger.warning(
                "The upload failed. The next checkpoint, or `swarmpulse publish`, tries again. {}", last_line
            )
        else:
            logger.info("{}", last_line)
