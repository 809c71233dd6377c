"""Reads a run's reports. It trusts no replica, verifies each new record once, and judges each record alone."""

import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from swarmpulse.schemas.report import Report
from swarmpulse.swarm.admission import Door
from swarmpulse.swarm.identity import peer_id_of
from swarmpulse.swarm.records import Rejected, claimed_place, report_keys, unseal

if TYPE_CHECKING:
    from swarmpulse.swarm.hive.gathering import Cursors
    from swarmpulse.swarm.hive.node import Node

_SWEEP_PERIOD = 300.0


@dataclass(frozen=True)
class Reading:
    rejected: Counter[str]
    complete: bool


class Reader:
    def __init__(self, node: "Node", run_id: str, instance: str | None) -> None:
        self._node, self._keys, self._instance = node, report_keys(run_id), instance
        self._cursors: Cursors = {}
        self._expiries: dict[bytes, float] = {}  # of the newest genuine record under each subkey
        self._junk: set[bytes] = set()
        self._swept_at = time.time()

    def read(self, take: Callable[[str, Report], object], door: Door | None = None) -> Reading:
        """`take` gets each new report with its peer's ID, one by one, so that old and new never fill memory together.

        In an invite-only run, `door` says whose reports count.
        """
        fetched, now = self._node.fetch_reports(self._keys, self._cursors), time.time()
        rejected, junk = fetched.refused, set()
        for key, values in fetched.values.items():
            for raw in values:
                subkey, expires_at = claimed_place(raw)
                if expires_at <= self._expiries.get(subkey, -math.inf):
                    continue
                try:
                    if not self._junk or raw not in self._junk:
                        take(*self._judge(raw, key, door, now))
                        self._expiries[subkey] = expires_at
                        continue
                except Rejected as rejection:
                    rejected[rejection.reason] += 1
                junk.add(raw)
        self._cursors, self._junk = fetched.cursors, junk
        if not 0 <= now - self._swept_at < _SWEEP_PERIOD:
            self._swept_at, self._expiries = now, {each: at for each, at in self._expiries.items() if at > now}
        return Reading(rejected, fetched.complete)

    def _judge(self, raw: bytes, key: bytes, door: Door | None, now: float) -> tuple[str, Report]:
        record = unseal(raw, key, now)
        report = record.parse(Report)
        if self._instance is not None and report.instance not in (None, self._instance):
            raise Rejected("other_run")
        peer_id = peer_id_of(record.signer)
        if door is None:  # nobody has checked its pass, so it must not be shown
            return peer_id, report.model_copy(update={"admission": None}) if report.admission else report
        # A report may have waited for us until after its invitation expired.
        if door.refusal(report.admission, peer_id, min(now, report.sent_at), writing=True):
            raise Rejected("not_invited")
        return peer_id, report
