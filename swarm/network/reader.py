"""Reads a run's reports. It trusts no replica, verifies each new record once, and judges each record alone."""

import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from swarmpulse.schemas.report import Report
from swarmpulse.swarm.metrics.account import MISSED_REPORTS, is_stock
from swarmpulse.swarm.metrics.ledger import MAX_PEERS
from swarmpulse.swarm.protocol.admission import AdmissionPolicy
from swarmpulse.swarm.protocol.identity import peer_id_of
from swarmpulse.swarm.protocol.records import Rejected, claimed_place, report_keys, verify
from swarmpulse.swarm.protocol.volunteers import is_genuine

if TYPE_CHECKING:
    from swarmpulse.swarm.dht.node import Node
    from swarmpulse.swarm.dht.report_fetcher import Cursors

_SWEEP_PERIOD = 300.0
_PROGRESS_LIFETIME = 60.0  # of hivemind's record of a peer's step


@dataclass(frozen=True)
class ReadResult:
    rejected: Counter[str]
    complete: bool


class Reader:
    """Fetches a run's reports from their replicas, and verifies each new one once."""

    def __init__(self, node: "Node", run_id: str, instance: str | None, *, needs_spec: bool = False) -> None:
        self.other_run_averages = False
        self.other_run_stock_ids: set[str] = set()
        """The stock IDs of peers of another run with this ID, which must not be counted as stock trainers."""
        self._needs_spec = needs_spec
        self._node = node
        self._keys = report_keys(run_id)
        self._instance = instance
        self._cursors: Cursors = {}
        self._expiries: dict[bytes, float] = {}  # the expiry of the newest verified record, by subkey
        self._junk: set[bytes] = set()
        self._swept_at = time.time()

    def read(self, take: Callable[[str, Report], object], policy: AdmissionPolicy | None = None) -> ReadResult:
        """Call `take(peer_id, report)` for each new report, one at a time, so that no second copy fills memory.

        In an invite-only run, `policy` says whose reports count.
        """
        fetched = self._node.fetch_reports(self._keys, self._cursors)
        now = time.time()
        rejected = fetched.refused
        junk = set()
        for key, values in fetched.values.items():
            for raw in values:
                subkey, expires_at = claimed_place(raw)
                if expires_at <= self._expiries.get(subkey, -math.inf):
                    continue
                try:
                    if not self._junk or raw not in self._junk:
                        take(*self._judge(raw, key, policy, now))
                        self._expiries[subkey] = expires_at
                        continue
                except Rejected as rejection:
                    rejected[rejection.reason] += 1
                junk.add(raw)
        self._cursors = fetched.cursors
        self._junk = junk
        if not 0 <= now - self._swept_at < _SWEEP_PERIOD:
            self._swept_at = now
            self._expiries = {each: at for each, at in self._expiries.items() if at > now}
        return ReadResult(rejected, fetched.complete)

    def _judge(self, raw: bytes, key: bytes, policy: AdmissionPolicy | None, now: float) -> tuple[str, Report]:
        record = verify(raw, key, now)
        report = record.parse(Report)
        if self._instance is not None and report.instance not in (None, self._instance):
            self._note_other_run(report, now)
            raise Rejected("other_run")
        if self._needs_spec and report.instance is None:  # a peer without the spec is not training the run's model
            raise Rejected("no_spec")
        peer_id = peer_id_of(record.signer)
        if report.volunteer is not None and not is_genuine(report.volunteer, peer_id):
            report = report.model_copy(update={"volunteer": None})
        if policy is None:  # nobody has checked its pass, so it must not be shown
            return peer_id, report.model_copy(update={"admission": None}) if report.admission else report
        # A report may have waited for us until after its invitation expired.
        if policy.refusal(report.admission, peer_id, min(now, report.sent_at), writing=True):
            raise Rejected("not_invited")
        return peer_id, report

    def _note_other_run(self, report: Report, now: float) -> None:
        if report.stock_id is not None and is_stock(report.stock_id) and len(self.other_run_stock_ids) < MAX_PEERS:
            self.other_run_stock_ids.add(report.stock_id)
        if report.averaging is not None and not report.averaging.apart and report.state != "left":
            self.other_run_averages |= now - report.sent_at < MISSED_REPORTS * report.period + _PROGRESS_LIFETIME
