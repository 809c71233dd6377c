"""Reads a run's reports. It trusts no replica, verifies each new record once, and judges each record alone."""

import time
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING

from swarmpulse.schemas.report import Report
from swarmpulse.swarm.admission import Door
from swarmpulse.swarm.identity import peer_id_of
from swarmpulse.swarm.records import Rejected, report_keys, unseal

if TYPE_CHECKING:
    from swarmpulse.swarm.hive.node import Node


@dataclass(frozen=True)
class Reading:
    reports: list[tuple[str, Report]]
    """The peer ID and report of each record that the read before did not find."""
    rejected: Counter[str]
    complete: bool


class Reader:
    def __init__(self, node: "Node", run_id: str, instance: str | None) -> None:
        self._node, self._keys, self._instance = node, report_keys(run_id), instance
        self._seen: dict[bytes, set[bytes]] = {}

    def read(self, door: Door | None = None) -> Reading:
        """In an invite-only run, `door` says whose reports count."""
        fetched, now = self._node.fetch_reports(self._keys), time.time()
        reports, rejected = [], fetched.refused
        for key, values in fetched.values.items():
            for raw in values - self._seen.get(key, set()):
                try:
                    reports.append(self._judge(raw, key, door, now))
                except Rejected as rejection:
                    rejected[rejection.reason] += 1
        self._seen = fetched.values
        return Reading(reports, rejected, fetched.complete)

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
