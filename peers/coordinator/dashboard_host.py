"""The coordinator's dashboard runs in a process of its own, on the database, so no reader can delay a decision."""

import os
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from loguru import logger

from swarmpulse.swarm.runtime.listening import endpoint_of, listen, url_of
from swarmpulse.swarm.runtime.worker import Worker

LINGERING = 3.0  # seconds for which open pages may still fetch the last figures
_CHECK_PERIOD = 5.0
_MAX_RESTARTS = 20


class DashboardHost:
    """Runs the dashboard's server in a process of its own."""

    def __init__(self, endpoint: str | None, state_dir: Path) -> None:
        with listen(endpoint) as listener:
            self._endpoint = endpoint_of(listener)
            self._state_dir = state_dir
            self._restarts = 0
            self._process = self._spawn(listener)
        self.url = url_of(self._endpoint)
        self._worker = Worker("dashboard", self._revive)
        self._worker.start(after=_CHECK_PERIOD)

    def close(self) -> None:
        self._worker.close(timeout=_CHECK_PERIOD)
        with suppress(subprocess.TimeoutExpired):
            self._process.communicate(b"\n", timeout=LINGERING + 1)
        self._process.kill()  # safe, since the dashboard only reads
        self._process.wait()

    def _spawn(self, listener: socket.socket) -> subprocess.Popen[bytes]:
        arguments = [str(self._state_dir), str(listener.fileno()), str(os.getpid())]
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "swarmpulse.peers.dashboard", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            process_group=0,  # the terminal's Ctrl-C is for the coordinator
        )

    def _revive(self) -> float:
        if self._process.poll() is not None and self._restarts < _MAX_RESTARTS:
            self._restarts += 1
            logger.warning("The dashboard's process died. Starting it again.")
            with listen(self._endpoint) as listener:
                self._process = self._spawn(listener)
        return _CHECK_PERIOD
