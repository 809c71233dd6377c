"""The `Sink` protocol, and the thread that feeds each sink for the coordinator."""

import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol, TypeVar

from loguru import logger

from swarmpulse.schemas.status import RunStatus
from swarmpulse.swarm.runtime.errors import gist

Result = TypeVar("Result")

HANG_TIME = 60.0
CLOSING_TIME = 20.0
_BACKLOG = 10_000
FIRST_RETRY = 5.0
_LONGEST_RETRY = 300.0


class SinkUpdate(NamedTuple):
    """The run's status at one refresh, with an alert if something deserves a message."""

    status: RunStatus
    alert: str | None = None
    """What people should be told, as the end of a sentence about the run. Only then does `status` list peers."""

    def figures(self) -> dict[str, float]:
        """The metrics to log, by name. The first five are named as in hivemind's stock monitor."""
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
    """Somewhere outside swarmpulse that a run's figures go to, such as TensorBoard."""

    def log(self, update: SinkUpdate) -> None: ...

    def close(self) -> None: ...


class SinkWorker:
    """Feeds one sink from a thread of its own, so that a slow or failing sink holds up nothing.

    A sink that fails to open is retried, and then gets the updates that it missed. `patience` is the extra seconds
    that a sink may take before it counts as hanging, for one whose server can ask it to wait.
    """

    def __init__(self, name: str, open_sink: Callable[[], Sink], patience: float = 0.0) -> None:
        self._patience = patience
        self._name = name
        self._open_sink = open_sink
        self._backlog: deque[SinkUpdate] = deque(maxlen=_BACKLOG)
        self._news = threading.Condition()
        self._closing = self._in_trouble = False
        self._busy_since: float | None = None
        self._thread = threading.Thread(target=self._run, name=f"swarmpulse-{name}", daemon=True)
        self._thread.start()

    def offer(self, update: SinkUpdate) -> None:
        if (since := self._busy_since) is not None and time.monotonic() - since > HANG_TIME + self._patience:
            self._report("it hangs")
        with self._news:
            self._backlog.append(update)
            self._news.notify()

    def close(self) -> None:
        with self._news:
            self._closing = True
            self._news.notify()
        self._thread.join(CLOSING_TIME + self._patience)
        if self._thread.is_alive():
            self._report("it hangs")

    def _run(self) -> None:
        sink = self._open()
        while sink is not None:
            with self._news:
                self._news.wait_for(lambda: self._backlog or self._closing)
                update = self._backlog.popleft() if self._backlog else None
            if update is None:
                self._try(sink.close)
                return
            self._try(partial(sink.log, update))

    def _open(self) -> Sink | None:
        pause = FIRST_RETRY
        while (sink := self._try(self._open_sink)) is None and not self._closing:
            with self._news:
                self._news.wait_for(lambda: self._closing, pause)
            pause = min(2 * pause, _LONGEST_RETRY)
        if sink is not None and self._in_trouble:
            self._in_trouble = False
            logger.info("{} works now.", self._name)
        return sink

    def _try(self, action: Callable[[], Result]) -> Result | None:
        self._busy_since = time.monotonic()
        try:
            return action()
        except Exception as error:  # a sink's library may raise anything
            self._report(gist(error))
            return None
        finally:
            self._busy_since = None

    def _report(self, problem: str) -> None:
        if not self._in_trouble:
            self._in_trouble = True
            logger.warning("{} fails: {}. The run goes on, and this is not reported again.", self._name, problem)
