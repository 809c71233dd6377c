"""Serving an averager's state without shared memory.

hivemind hands the weights and the optimizer's state to the averager's process in shared memory, with a descriptor for
each tensor. That would exhaust a machine which can only just train, at any download. So they go through a file.
"""

import secrets
from pathlib import Path
from typing import Any

import torch
from hivemind import DecentralizedAverager
from hivemind.utils import MPFuture


class _Handover:
    """Stands in for the future that hivemind's thread in the training process fulfils."""

    def __init__(self, future: MPFuture, path: Path) -> None:
        self._future = future
        self._path = path

    def set_result(self, state: tuple[bytes, Any, Any]) -> None:
        metadata, tensors, infos = state
        torch.save(tensors, self._path)
        self._future.set_result((metadata, infos))

    def set_exception(self, error: BaseException) -> None:
        if not self._future.done():  # the download may have been given up
            self._future.set_exception(error)
        self._path.unlink(missing_ok=True)


def serve_state_through(folder: Path) -> None:
    """In an averager's process, take the state from the training process through a file in `folder`."""

    async def state_from_host(averager: DecentralizedAverager) -> tuple[bytes, Any, Any]:
        future = MPFuture()
        path = folder / f"state-{secrets.token_hex(8)}"
        try:
            averager._inner_pipe.send(("_TRIGGER_GET_CURRENT_STATE", _Handover(future, path)))
            metadata, infos = await future
            return metadata, torch.load(path, mmap=True, weights_only=True), infos
        finally:
            path.unlink(missing_ok=True)

    DecentralizedAverager._get_current_state_from_host_process = state_from_host
