"""Background work that repeats, and whose failures reach the log instead of the training loop."""

import threading
import traceback
from collections.abc import Callable

from loguru import logger

from swarmpulse.swarm.runtime.errors import NodeDown, SwarmpulseError

_RETRY_PERIOD = 1.0


class Worker:
    """Calls `turn` in a thread, again after as many seconds as it returns, or as soon as it is nudged."""

    def __init__(self, name: str, turn: Callable[[], float]) -> None:
        self._name = name
        self._turn = turn
        self._nudged = threading.Event()
        self.closing = False
        self._thread = threading.Thread(target=self._run, name=f"swarmpulse-{name}", daemon=True)

    def start(self, after: float = 0.0) -> None:
        self._delay = after
        self._thread.start()

    def nudge(self) -> None:
        self._nudged.set()

    def close(self, timeout: float = 0) -> bool:
        """Take no further turn, and wait for up to `timeout` for the one in progress. Returns whether it is over."""
        self.closing = True
        self._nudged.set()
        if self._thread.is_alive():
            self._thread.join(timeout)
        return not self._thread.is_alive()

    def _run(self) -> None:
        last_failure = None
        self._nudged.wait(self._delay)
        self._nudged.clear()
        while not self.closing:
            try:
                pause = self._turn()
                last_failure = None
            except Exception as error:
                # `NodeDown` is logged once, by whoever restarts the network process, and not by every worker.
                if not self.closing and repr(error) != last_failure and not isinstance(error, NodeDown):
                    unexpected = not isinstance(error, SwarmpulseError | OSError)
                    # loguru's default traceback would print local values.
                    detail = traceback.format_exc() if unexpected else error
                    logger.warning("The {} failed and will try again: {}", self._name, detail)
                pause = _RETRY_PERIOD
                last_failure = repr(error)
            if self._nudged.wait(max(0.0, pause)):
                self._nudged.clear()
