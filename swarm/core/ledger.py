"""Who has reported what.

Counters are cumulative within a launch, and a peer's total is the sum over its launches. So a lost, repeated or
reordered report changes nothing, and neither does a restart of either side.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from swarmpulse.schemas.report import PeerState, Report

MISSED_REPORTS = 3
CLOCK_TOLERANCE = 3.0  # what hivemind allows between two nodes
_DELIVERY_TIME = 1.0


@dataclass(frozen=True, slots=True)
class Launch:
    """The newest report from one start of a peer's process."""

    peer_id: str
    report: Report
    heard_at: float


@dataclass(slots=True)
class Account:
    latest: Launch
    launches: dict[str, Launch] = field(default_factory=dict)

    @property
    def samples(self) -> int:
        return sum(launch.report.samples_total for launch in self.launches.values())

    @property
    def tokens(self) -> int | None:
        return total(launch.report.tokens_total for launch in self.launches.values())

    def is_recent(self, now: float) -> bool:
        return now - self.latest.heard_at <= MISSED_REPORTS * self.latest.report.period + _DELIVERY_TIME

    def state(self, now: float) -> PeerState | Literal["lost"]:
        state = self.latest.report.state
        return state if state == "left" or self.is_recent(now) else "lost"


def is_stock(peer_id: str) -> bool:
    """Our peers' IDs hold an Ed25519 key. A stock trainer's is the hash of an RSA key."""
    return peer_id.startswith("Qm")


def total(counts: Iterable[int | None]) -> int | None:
    """The sum of the known counts, or None if none is known."""
    known = [count for count in counts if count is not None]
    return sum(known) if known else None


class Ledger:
    def __init__(self, launches: Iterable[Launch] = ()) -> None:
        self._accounts: dict[str, Account] = {}
        self.stock_ids: set[str] = set()
        """Signers of stock records who are our own peers, and are counted as those."""
        for launch in sorted(launches, key=lambda launch: launch.heard_at):
            self._enter(launch)

    def __iter__(self) -> Iterator[Account]:
        return (account for peer_id, account in self._accounts.items() if peer_id not in self.stock_ids)

    def latest_report(self, peer_id: str) -> Report | None:
        return self._accounts[peer_id].latest.report if peer_id in self._accounts else None

    def record(self, peer_id: str, report: Report, now: float, *, watching: bool) -> Launch | None:
        """Enter a report, and return its launch if it was news.

        `watching` says that the reader looked a moment ago, so a changed report is fresh whatever its sender's clock
        says. Any other report may have lain in the DHT for minutes, and is as old as it claims.
        """
        account = self._accounts.get(peer_id)
        known = account.launches.get(report.launch) if account else None
        if known is not None and report.sequence <= known.report.sequence:
            return None
        heard_at = now if known and watching else min(now, report.sent_at + CLOCK_TOLERANCE)
        launch = Launch(peer_id, report, heard_at)
        self._enter(launch)
        return launch

    def _enter(self, launch: Launch) -> None:
        account = self._accounts.setdefault(launch.peer_id, Account(launch))
        account.launches[launch.report.launch] = launch
        if launch.report.stock_id is not None and is_stock(launch.report.stock_id):
            self.stock_ids.add(launch.report.stock_id)
        latest = account.latest
        # The sender's clock orders its launches, unless it has stepped back and only an "earlier" one still reports.
        if (
            launch.report.launch == latest.report.launch
            or launch.report.sent_at >= latest.report.sent_at
            or launch.heard_at > latest.heard_at + CLOCK_TOLERANCE
        ):
            account.latest = launch
