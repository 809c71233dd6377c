"""Hands incoming calls from the DHT process to the main process, when only that knows the answer."""

import asyncio
import contextlib
from typing import NamedTuple

_MAX_WAITING = 16


class Question(NamedTuple):
    """A request from another node, which is waiting for the answer."""

    caller: str
    body: bytes


class Mailbox:
    """A queue of questions. The main process takes one, and answers it before it takes the next."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._questions: asyncio.Queue[tuple[Question, asyncio.Future[bytes]]] = asyncio.Queue(_MAX_WAITING)
        self._reply: asyncio.Future[bytes] | None = None

    async def ask(self, question: Question) -> bytes:
        reply: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        self._questions.put_nowait((question, reply))
        return await asyncio.wait_for(reply, self._timeout)

    async def take(self, timeout: float) -> Question | None:
        """The next question, or None if none came within `timeout` or its caller has given up."""
        with contextlib.suppress(TimeoutError):
            question, self._reply = await asyncio.wait_for(self._questions.get(), timeout)
            return None if self._reply.done() else question
        return None

    def answer(self, answer: bytes) -> None:
        if self._reply is not None and not self._reply.done():
            self._reply.set_result(answer)
