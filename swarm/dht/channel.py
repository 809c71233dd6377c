"""Calls from any thread of ours to coroutines in the DHT process.

hivemind's own command pipe has no lock, hangs on large arguments, and blocks its caller when the process stalls.
Both ends of this socket are our own processes, so pickle is safe here.
"""

import asyncio
import contextlib
import itertools
import pickle
import socket
import struct
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from swarmpulse.swarm.runtime.errors import JoinError, NodeDown

Result = TypeVar("Result")

_LENGTH = struct.Struct(">Q")


def _frame(message: object) -> bytes:
    payload = pickle.dumps(message)
    return _LENGTH.pack(len(payload)) + payload


class Channel:
    """Our end of the socket to a DHT process. Any thread may call through it."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._sending = threading.Lock()
        self._numbers = itertools.count()
        self._pending: dict[int, Future[Any]] = {}
        self.closed = False
        threading.Thread(target=self._receive, name="swarmpulse-channel", daemon=True).start()

    def call(self, method: Callable[..., Awaitable[Result]], *args: object, timeout: float) -> Result:
        """Run `method(target, *args)` in the DHT process. `method` is pickled by name, so it must be importable."""
        number = next(self._numbers)
        future = self._pending[number] = Future[Result]()
        try:
            if self.closed or not self._sending.acquire(timeout=timeout):
                raise TimeoutError
            try:
                self._socket.sendall(_frame((number, method, args)))
            finally:
                self._sending.release()
            return future.result(timeout)
        except OSError:  # TimeoutError is one
            raise NodeDown("The network process does not answer.") from None
        finally:
            del self._pending[number]

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _receive(self) -> None:
        ended = contextlib.suppress(OSError, EOFError, struct.error, pickle.UnpicklingError)
        with self._socket, self._socket.makefile("rb") as stream, ended:
            while True:
                (length,) = _LENGTH.unpack(stream.read(_LENGTH.size))
                number, result, error = pickle.loads(stream.read(length))
                future = self._pending.get(number)
                if future is not None and error is None:
                    future.set_result(result)
                elif future is not None:
                    future.set_exception(JoinError(error))
        self.closed = True
        for future in list(self._pending.values()):
            if not future.done():
                future.set_exception(ConnectionError())


async def serve(target: object, connection: socket.socket) -> None:
    """Run each call as a task on `target`, until the other end closes."""
    reader, writer = await asyncio.open_unix_connection(sock=connection)
    tasks: set[asyncio.Task[None]] = set()

    async def answer(number: int, method: Callable[..., Awaitable[object]], args: tuple[object, ...]) -> None:
        try:
            writer.write(_frame((number, await method(target, *args), None)))
        except Exception as error:
            writer.write(_frame((number, None, f"The network process failed in {method.__name__}: {error!r}")))

    try:
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                (length,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
                task = asyncio.create_task(answer(*pickle.loads(await reader.readexactly(length))))
                tasks.add(task)
                task.add_done_callback(tasks.discard)
    finally:
        for task in tasks:
            task.cancel()
        writer.close()
