"""Signs and stores a peer's reports, in the background."""

import contextlib
import math
import random
import threading
import time
from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING

from loguru import logger

from swarmpulse.schemas.report import MAX_USER_METRICS, Report
from swarmpulse.swarm.protocol.identity import Identity
from swarmpulse.swarm.protocol.records import MAX_LIFETIME, Kind, Record, sign
from swarmpulse.swarm.protocol.report_size import encode_report
from swarmpulse.swarm.runtime.errors import NodeDown
from swarmpulse.swarm.runtime.worker import Worker

if TYPE_CHECKING:
    from swarmpulse.swarm.dht.node import Node

# A report outlives its peer, so that a coordinator that was down meanwhile still credits the work.
LIFETIME = 15 * 60.0
GOODBYE_LIFETIME = MAX_LIFETIME[Kind.REPORT]
_GOODBYE_TIMEOUT = 5.0
_STOCK_LIFETIME = 60.0
_RETRY_PERIOD = 2.0
_FAILURES_BEFORE_WARNING = 2


def sign_report(identity: Identity, run_id: str, report: Report, after: float = 0.0) -> Record:
    """Sign a report that expires later than `after`, even if the clock stepped back: replicas keep the later expiry."""
    lifetime = GOODBYE_LIFETIME if report.state == "left" else LIFETIME
    expires_at = max(report.sent_at + lifetime, math.nextafter(after, math.inf))
    body, left_out = encode_report(report)
    if left_out:
        _warn_once_of(left_out[-1])
    return sign(identity, Kind.REPORT, run_id, body, expires_at, slot=bytes.fromhex(report.launch))


@lru_cache(maxsize=MAX_USER_METRICS)
def _warn_once_of(metric: str) -> None:
    logger.warning("A report has no room for the last metrics, up to {}. Use fewer, or shorter names.", metric)


class Publisher:
    """Publishes the reports that `compose(periodic)` builds: one each period, and an extra one for each `nudge`."""

    def __init__(
        self, node: "Node", identity: Identity, run_id: str, compose: Callable[[bool], Report], *, stock_too: bool
    ) -> None:
        self._stock_too = stock_too
        self._node = node
        self._identity = identity
        self._run_id = run_id
        self._compose = compose
        self._expires_at = self._due = 0.0
        self._extra_at = math.inf
        self.spread = 0.0
        """The longest random delay of an extra report, since all peers of a large swarm hear the same news at once."""
        self.delivered = False
        """Whether another node has stored the last report, which `close` sends."""
        self._failures = 0
        self._signing = threading.Lock()
        self._worker = Worker("publisher", self._turn)

    def start(self) -> None:
        self._worker.start()

    def nudge(self) -> None:
        self._extra_at = min(self._extra_at, time.monotonic() + random.uniform(0, self.spread))
        self._worker.nudge()

    def close(self) -> None:
        """Publish one last report, but wait only a few seconds for it."""
        self._worker.close()
        with contextlib.suppress(NodeDown):
            goodbye, _ = self._next_record(periodic=False)
            self.delivered = self._node.publish(goodbye, urgent=True, timeout=_GOODBYE_TIMEOUT) > 0

    def _turn(self) -> float:
        if min(self._due, self._extra_at) <= time.monotonic():
            self._extra_at = math.inf
            stored = False
            try:
                stored = self.publish(periodic=time.monotonic() >= self._due)
            finally:
                if not stored:
                    self._extra_at = min(self._extra_at, time.monotonic() + _RETRY_PERIOD + self.spread)
            self._log_failures(stored)
        return min(self._due, self._extra_at) - time.monotonic()

    def publish(self, *, periodic: bool) -> bool:
        """Publish one report now, and return whether another node has stored it."""
        record, report = self._next_record(periodic)
        period = report.period
        self._due = min(self._due, time.monotonic() + period)
        if periodic:
            self._due = time.monotonic() + period * random.uniform(0.9, 1.0)  # keeps peers out of lockstep
        stored = self._node.publish(record, urgent=not periodic and not self.spread)
        if self._stock_too and report.state == "training" and report.metrics and report.metrics.mini_steps:
            # The stock monitor divides by mini_steps, and counts a peer as alive until its record expires.
            expiry = report.sent_at + max(_STOCK_LIFETIME, 3 * period)
            self._node.publish_stock(self._node.stock_signer.sign(self._run_id, report.metrics, expiry))
        return stored > 0

    def _log_failures(self, stored: bool) -> None:
        if stored and self._failures >= _FAILURES_BEFORE_WARNING:
            logger.info("Reports reach the swarm again.")
        self._failures = 0 if stored else self._failures + 1
        if self._failures == _FAILURES_BEFORE_WARNING:
            logger.warning("No other node takes our reports. Training goes on, and they count once one does.")

    def _next_record(self, periodic: bool) -> tuple[Record, Report]:
        with self._signing:  # the goodbye may overlap a turn, and the later report must get the later expiry
            report = self._compose(periodic)
            record = sign_report(self._identity, self._run_id, report, after=self._expires_at)
            self._expires_at = record.expires_at
        return record, report
