"""A process that runs the task's model for a coordinator, so that neither its speed nor its death touches the run."""

import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from swarmpulse.swarm.runtime.errors import SwarmpulseError


class ModelProcess:
    """A subprocess, started on demand and again after a failure. `module` must call `training.service.serve`."""

    def __init__(self, module: str, arguments: Callable[[], tuple[object, ...]]) -> None:
        self._module = module
        self._arguments = arguments
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self._closed = False

    def ask(self, *request: object) -> Any:
        """Send a request and wait for its answer. Call it from one thread only. Raises `SwarmpulseError`."""
        requests = [request] if self._process else [self._arguments(), request]
        process = self._running()
        assert process.stdin is not None and process.stdout is not None
        try:
            process.stdin.write(b"".join(map(pickle.dumps, requests)))
            process.stdin.flush()
            answer = pickle.load(process.stdout)
        except (EOFError, ValueError, BrokenPipeError, pickle.UnpicklingError):
            answer = "Its process died. Check the free memory."
        if isinstance(answer, str):
            self.end()
            raise SwarmpulseError(answer)
        return answer

    def end(self) -> None:
        """Kill the process, from any thread. The next `ask` starts a new one."""
        with self._lock:
            process, self._process = self._process, None
        if process is not None:
            with suppress(BrokenPipeError), process:
                process.kill()

    def close(self) -> None:
        self._closed = True
        self.end()

    def _running(self) -> "subprocess.Popen[bytes]":
        with self._lock:
            if self._closed:
                raise SwarmpulseError("The coordinator is closing.")
            if self._process is None:  # its own session keeps Ctrl-C from reaching it
                command = [sys.executable, "-P", "-m", self._module]
                self._process = subprocess.Popen(
                    command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
                )
            return self._process
