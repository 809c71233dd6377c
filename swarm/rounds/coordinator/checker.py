"""Spot checks of a sparse run's updates, within a share of one core's time. No step waits for one."""

import queue
import time
from collections.abc import Mapping

from loguru import logger

from swarmpulse.schemas.checks import EXPLANATIONS, Check, Fault
from swarmpulse.schemas.rounds import Head
from swarmpulse.swarm.rounds.checks.candidates import Candidates, SpotCheck
from swarmpulse.swarm.rounds.checks.trust import Trust
from swarmpulse.swarm.runtime.errors import SwarmpulseError, gist
from swarmpulse.swarm.runtime.worker import Worker
from swarmpulse.swarm.sync.model_keeper import KeeperContext

_BROKEN = "Updates cannot be recomputed, so for now they are only screened, and newcomers stay newcomers."
_IDLE = 5.0
_SAVED_UP = 10.0  # seconds of checking that a quiet spell can leave for later
_FIRST_PAUSE = 5.0
_LONGEST_PAUSE = 300.0


class Checker:
    """Schedules spot checks. The keeper's thread calls it and owns `trust`; a worker waits for the checking process."""

    def __init__(self, context: KeeperContext) -> None:
        self.trust = Trust(context.database.check_histories().peers)
        self._context = context
        self._share = context.check_share
        self._candidates = Candidates(self.trust)
        self._told_of: Mapping[str, Fault] = self.trust.left_out
        self._asked: tuple[SpotCheck, Head] | None = None
        self._answers: queue.SimpleQueue[tuple[str, Check]] = queue.SimpleQueue()
        self._due_at = time.monotonic()
        self._broken_until = self._pause = 0.0
        self._process = context.task_work.recomputation()
        self._worker = Worker("checker", self._turn)
        self._worker.start()

    @property
    def candidates(self) -> Candidates | None:
        """The updates that wait for a check, or None if this run's updates cannot be recomputed."""
        return self._candidates if self._share and self._context.spec.corpus else None

    @property
    def warnings(self) -> list[str]:
        return [_BROKEN] * bool(self._pause)

    def review(self, head: Head, *, leading: bool) -> None:
        now = time.monotonic()
        self.trust.recomputes = self.candidates is not None
        self.trust.interrupted = now < self._broken_until
        self.trust.review(time.time())
        while not self._answers.empty():
            self.trust.checked(*self._answers.get())
        self._tell_of_changes()
        is_due = leading and self._asked is None and now >= max(self._due_at, self._broken_until)
        if is_due and (sample := self._candidates.take(head.step)):
            self._asked = sample, head
            self._worker.nudge()

    def forget_updates(self) -> None:
        """Drop the updates that wait for a check, because the chain has been replaced."""
        self._candidates.clear()

    def close(self) -> None:
        self._worker.close()
        self._process.close()

    def _tell_of_changes(self) -> None:
        before, left_out = self._told_of, self.trust.left_out
        if left_out is not before:
            self._told_of = left_out
            for peer in left_out.keys() - before.keys():
                logger.warning("Peer {} is left out of steps: {}.", peer, EXPLANATIONS[left_out[peer]])
            for peer in before.keys() - left_out.keys():
                logger.info("Peer {} passes its checks again.", peer)

    def _turn(self) -> float:
        if self._asked is None:
            return _IDLE
        sample, head = self._asked
        try:
            check, seconds = self._process.ask(sample, head)
            self._pause = 0.0
            began = time.monotonic() - seconds
            self._due_at = max(self._due_at, began - _SAVED_UP / self._share) + seconds / self._share
            if check is not None:
                self._answers.put((sample.peer, check))
        except (SwarmpulseError, OSError) as error:
            if not self._worker.closing and not self._pause:
                logger.warning("{} {}", _BROKEN, gist(error))
            self._pause = min(max(_FIRST_PAUSE, 2 * self._pause), _LONGEST_PAUSE)
            self._broken_until = time.monotonic() + self._pause
        finally:
            self._asked = None
        return _IDLE
