"""A peer's count of what has become of the samples that it has computed."""

import threading
from collections import Counter

from loguru import logger

from swarmpulse.schemas.work import DROP_CAUSES, Work

_UNREMARKABLE = ("ended", "left", "non_finite")  # no warning: the receipt and `StepDriver` report these


class WorkAccount:
    """Counts each computed sample as held until it is delivered or dropped, so none goes missing. Thread-safe."""

    def __init__(self) -> None:
        self.work = Work()
        """The current counts. The object is replaced, never changed in place."""
        self.computed = 0
        self._drops: Counter[str] = Counter()
        self._lock = threading.Lock()

    def compute(self, samples: int) -> None:
        self.computed += samples
        self._move(held=samples)

    def deliver(self, samples: int) -> None:
        self._move(held=-samples, delivered=samples)

    def drop(self, samples: int, cause: str, why: str | None = None) -> None:
        """Count samples that went into no step. Warns at the 1st, 2nd, 4th, 8th... drop for each cause."""
        if samples > 0:
            self._move(held=-samples, dropped={cause: samples})
            self._drops[cause] += 1
            if self._drops[cause].bit_count() == 1 and cause not in _UNREMARKABLE:
                logger.warning("Work on {:,} samples went into no step: {}.", samples, why or DROP_CAUSES[cause])

    def _move(self, held: int, delivered: int = 0, dropped: dict[str, int] | None = None) -> None:
        with self._lock:
            old = self.work
            self.work = Work(
                held=max(0, old.held + held),
                delivered=old.delivered + delivered,
                dropped=dict(Counter(old.dropped) + Counter(dropped)) if dropped else old.dropped,
            )
