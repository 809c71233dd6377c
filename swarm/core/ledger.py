"""Who has reported what.

Counters are cumulative within a launch, and a peer's total is the sum over its launches. So a lost, repeated or
reordered report changes nothing, and neither does a restart of either side, nor hearing it from another coordinator.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from swarmpulse.schemas.ledger import Launch
from swarmpulse.schemas.report import PeerState, Report
from swarmpulse.swarm.core.meter import HORIZON_IN_PERIODS

Pair = tuple[float, float]

MISSED_REPORTS = 3
CLOCK_TOLERANCE = 3.0  # what hivemind allows between two nodes
_DELIVERY_TIME = 1.0


@dataclass(slots=True)
class Account:
    """A peer's launches, and their sums and maxima."""

    latest: Launch
    launches: dict[str, Launch] = field(default_factory=dict)
    samples: int = 0
    tokens: int | None = None
    claimed_rates: Pair = (0.0, 0.0)
    seen_rates: Pair = (0.0, 0.0)
    went_back: bool = False

    def is_recent(self, now: float) -> bool:
        return now - self.latest.heard_at <= MISSED_REPORTS * self.latest.report.period + _DELIVERY_TIME

    def state(self, now: float) -> PeerState | Literal["lost"]:
        state = self.latest.report.state
        return state if state == "left" or self.is_recent(now) else "lost"

    def enter(self, launch: Launch) -> None:
        new, latest = launch.report, self.latest
        old = self.launches[new.launch].report if new.launch in self.launches else None
        self.launches[new.launch] = launch
        self.samples += new.samples_total - (old.samples_total if old else 0)
        if new.tokens_total is not None or self.tokens is not None:
            self.tokens = (self.tokens or 0) + (new.tokens_total or 0) - ((old.tokens_total or 0) if old else 0)
        self.claimed_rates = _higher(self.claimed_rates, launch.claimed_rates)
        self.seen_rates = _higher(self.seen_rates, launch.seen_rates)
        self.went_back |= launch.went_back
        # The sender's clock orders its launches, unless it has stepped back and only an "earlier" one still reports.
        if (
            new.launch == latest.report.launch
            or new.sent_at >= latest.report.sent_at
            or launch.heard_at > latest.heard_at + CLOCK_TOLERANCE
        ):
            self.latest = launch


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
        self.merge_all(launches)

    def __iter__(self) -> Iterator[Account]:
        return (account for peer_id, account in self._accounts.items() if peer_id not in self.stock_ids)

    def latest_report(self, peer_id: str) -> Report | None:
        return self._accounts[peer_id].latest.report if peer_id in self._accounts else None

    def record(self, peer_id: str, report: Report, now: float, *, watching: bool) -> Launch | None:
        """Enter a report, and return its launch if it was news.

        `watching` says that the reader looked a moment ago, so a changed report is fresh whatever its sender's clock
        says. Any other report may have lain in the DHT for minutes, and is as old as it claims.
        """
        known = self._known(peer_id, report)
        if known is not None and report.sequence <= known.report.sequence:
            return None
        heard_at = now if known and watching else min(now, report.sent_at + CLOCK_TOLERANCE)
        return self._enter(_follow(known, peer_id, report, heard_at))

    def merge(self, theirs: Launch) -> Launch | None:
        """Enter what another coordinator knows of a launch, and return the launch if that was news."""
        known = self._known(theirs.peer_id, theirs.report)
        if known is None:
            return self._enter(theirs)
        newer = theirs if theirs.report.sequence > known.report.sequence else known
        evidence = {
            "claimed_rates": _higher(known.claimed_rates, theirs.claimed_rates),
            "seen_rates": _higher(known.seen_rates, theirs.seen_rates),
            "went_back": known.went_back or theirs.went_back,
        }
        merged = newer.model_copy(update=evidence)
        return None if merged == known else self._enter(merged)

    def merge_all(self, launches: Iterable[Launch]) -> list[Launch]:
        return list(filter(None, map(self.merge, sorted(launches, key=lambda launch: launch.heard_at))))

    def _known(self, peer_id: str, report: Report) -> Launch | None:
        account = self._accounts.get(peer_id)
        return account.launches.get(report.launch) if account else None

    def _enter(self, launch: Launch) -> Launch:
        if launch.peer_id not in self._accounts:
            self._accounts[launch.peer_id] = Account(launch)
        self._accounts[launch.peer_id].enter(launch)
        if launch.report.stock_id is not None and is_stock(launch.report.stock_id):
            self.stock_ids.add(launch.report.stock_id)
        return launch


def _follow(known: Launch | None, peer_id: str, report: Report, heard_at: float) -> Launch:
    """Work comes in lumps, so a rise is spread over the time since the last one, and the horizon of a peer's rates."""
    samples = report.samples_total - (known.report.samples_total if known else 0)
    tokens = (report.tokens_total or 0) - ((known.report.tokens_total or 0) if known else 0)
    advanced_at = known.advanced_at if known else report.started_at
    claimed = report.metrics.samples_per_second if report.metrics else 0.0, report.tokens_per_second or 0.0
    seen = known.seen_rates if known else (0.0, 0.0)
    if samples > 0 or tokens > 0:
        if advanced_at is not None:
            span = max(0.0, report.sent_at - advanced_at) + HORIZON_IN_PERIODS * report.period
            seen = _higher(seen, (samples / span, tokens / span))
        advanced_at = report.sent_at
    return Launch(
        peer_id=peer_id,
        report=report,
        heard_at=heard_at,
        advanced_at=advanced_at,
        claimed_rates=_higher(known.claimed_rates, claimed) if known else claimed,
        seen_rates=seen,
        went_back=samples < 0 or tokens < 0 or (known is not None and known.went_back),
    )


def _higher(one: Pair, other: Pair) -> Pair:
    return max(one[0], other[0]), max(one[1], other[1])
