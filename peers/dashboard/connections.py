"""Keeps idle connections from using up the dashboard's connection limit."""

import asyncio
import time

from uvicorn.protocols.http.h11_impl import H11Protocol

MAX_CONNECTIONS = 500
_IDLE_TIME = 10.0
_LONGEST_ANSWER = 60.0


class IdleTimeoutProtocol(H11Protocol):
    """Drops idle and slow connections. uvicorn's own timer starts only after a response, and any byte stops it."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.answered_at = time.monotonic()
        self._timer = self.loop.call_later(_IDLE_TIME, self._check)
        if len(self.connections) >= MAX_CONNECTIONS:
            idle = [each for each in self.connections if isinstance(each, IdleTimeoutProtocol) and each.is_idle]
            min(idle, key=lambda each: each.answered_at).drop()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def on_response_complete(self) -> None:
        self.answered_at = time.monotonic()
        super().on_response_complete()

    @property
    def is_idle(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def drop(self) -> None:
        self.connections.discard(self)
        self.transport.abort()

    def _check(self) -> None:
        is_waiting = self.is_idle and not self.transport.get_write_buffer_size()
        if time.monotonic() - self.answered_at >= (_IDLE_TIME if is_waiting else _LONGEST_ANSWER):
            self.drop()
        else:
            self._timer = self.loop.call_later(_IDLE_TIME / 2, self._check)
