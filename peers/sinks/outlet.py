"""Feeds a sink from a thread of its own, so that one that fails or hangs costs the coordinator nothing."""

import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol, TypeVar

from loguru import logger

from swarmpulse.schemas.status import RunStatus
from swarmpulse.swarm.errors import gist

Result = TypeVar("Result")

HANG_TIME = 60.0
CLOSING_TIME = 20.0
_BACKLOG = 1000


class Reading(NamedTuple):
    status: RunStatus
    alert: str | None = None
    """What people should be told, as the end of a sentence about the run. Only then does `status` list peers."""

    def figures(self) -> dict[str, float]:
        """The first five have the names that hivemind's stock monitor gives them."""
        status = self.status
        figures = {
            "step": status.step,
            "loss": status.loss,
            "alive peers": status.active_peers,
            "samples": status.samples_total,
            "performance": status.samples_per_second,
            "tokens": status.tokens_total,
            "eval_loss": status.eval_loss,
            **{f"user/{name}": value for name, value in status.user_metrics.items()},
        }
        return {name: value for name, value in figures.items() if value is not None}


class Sink(Protocol):
    def log(self, reading: Reading) -> None: ...

    def close(self) -> None: ...


class Outlet:
    def __init__(self, name: str, open_sink: Callable[[], Sink]) -> None:
        self._name, self._open_sink = name, open_sink
        self._backlog: deque[Reading] = deque(maxlen=_BACKLOG)
        self._news = threading.Condition()
        self._closing = self._in_trouble = False
        self._busy_since: float | None = None
        self._thread = threading.Thread(target=self._run, name=f"swarmpulse-{name}", daemon=True)
        self._thread.start()

    def offer(self, reading: Reading) -> None:
        if (since := self._busy_since) is not None and time.monotonic() - since > HANG_TIME:
            self._report("it hangs")
        with self._news:
            self._backlog.append(reading)
            self._news.notify()

    def close(self) -> None:
        with self._news:
            self._closing = True
            self._news.notify()
        self._thread.join(CLOSING_TIME)
        if self._thread.is_alive():
            self._report("it hangs")

    def _run(self) -> None:
        sink = self._try(self._open_sink)
        while sink is not None:
            with self._news:
                self._news.wait_for(lambda: self._backlog or self._closing)
                reading = self._backlog.popleft() if self._backlog else None
            if reading is None:
                self._try(sink.close)
                return
            self._try(partial(sink.log, reading))

    def _try(self, action: Callable[[], Result]) -> Result | None:
        self._busy_since = time.monotonic()
        try:
            return action()
        except Exception as error:  # whatever another's library raises
            self._report(gist(error))
            return None
        finally:
            self._busy_since = None

    def _report(self, problem: str) -> None:
        if not self._in_trouble:
            self._in_trouble = True
            logger.warning("{} fails: {}. The run goes on, and this is not reported again.", self._name, problem)
