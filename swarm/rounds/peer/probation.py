"""A peer's side of being left out of steps: it says why, and rests between the batches that it sends to be checked."""

import time

from loguru import logger

from swarmpulse.schemas.checks import EXPLANATIONS

_FIRST_REST = 2.0
_LONGEST_REST = 60.0
_GROWTH = 1.1


class Probation:
    """Logs why this peer is left out, and backs off between its trial batches. Only the uploader's thread writes."""

    def __init__(self) -> None:
        self._reason: str | None = None
        self._rest = _FIRST_REST
        self._due_at = 0.0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due_at

    def hear(self, reason: str | None) -> None:
        if reason and reason != self._reason:
            logger.warning(
                "This peer has failed the coordinator's checks, so its work goes into no step: {}. A faulty driver "
                "or GPU can do that, so try --precision float32 or another --device. It now sends one batch at a time "
                "to be checked, and counts again by itself once those pass.",
                EXPLANATIONS.get(reason, reason),
            )
        elif self._reason and not reason:
            logger.info("This peer passes the coordinator's checks again, and its work counts.")
            self._rest = _FIRST_REST
        self._reason = reason

    def rest(self) -> None:
        self._due_at = time.monotonic() + self._rest
        self._rest = min(_GROWTH * self._rest, _LONGEST_REST)
