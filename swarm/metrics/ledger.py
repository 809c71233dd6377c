"""Who has reported what.

Counters are cumulative within a launch, and a peer's total is the sum over its launches. So a lost, repeated or
reordered report changes nothing, and neither does a restart of either side, nor hearing it from another coordinator.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from swarmpulse.schemas.ledger import LOSSES_KEPT, Launch
from swarmpulse.schemas.report import Report
from swarmpulse.swarm.metrics.account import CLOCK_TOLERANCE, MISSED_REPORTS, Account, higher, is_stock
from swarmpulse.swarm.metrics.meter import HORIZON_IN_PERIODS

MAX_PEERS = 100_000
MAX_LAUNCHES = 500_000
MAX_LAUNCHES_OF_ONE = 5_000
_LEAST_SLEEP = 10.0


def total(counts: Iterable[int | None]) -> int | None:
    """The sum of the known counts, or None if none is known."""
    known = [count for count in counts if count is not None]
    return sum(known) if known else None


class Ledger:
    """The newest report of each launch of each peer. Entries may come in any order, and more than once."""

    def __init__(self, launches: Iterable[Launch] = ()) -> None:
        self._accounts: dict[str, Account] = {}
        self.stock_ids: set[str] = set()
        """The stock-format IDs of peers that also write our reports. They are skipped, so that no peer counts twice."""
        self._launches = 0
        self.overflowed = False
        self.turned_away = 0
        """How many reports were refused because a limit on peers or launches was reached."""
        self.merge_all(launches)

    def __iter__(self) -> Iterator[Account]:
        accounts = self._accounts.values()
        return (each for each in accounts if each.id not in self.stock_ids) if self.stock_ids else iter(accounts)

    def account(self, peer_id: str) -> Account | None:
        return self._accounts.get(peer_id)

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
        return self._enter(_next_launch(known, peer_id, report, heard_at))

    def merge(self, theirs: Launch) -> Launch | None:
        """Enter what another coordinator knows of a launch, and return the launch if that was news."""
        known = self._known(theirs.peer_id, theirs.report)
        if known is None:
            return self._enter(theirs)
        newer = theirs if theirs.report.sequence > known.report.sequence else known
        merged = replace(
            newer,
            claimed_rates=higher(known.claimed_rates, theirs.claimed_rates),
            seen_rates=higher(known.seen_rates, theirs.seen_rates),
            went_back=known.went_back or theirs.went_back,
        )
        return None if merged == known else self._enter(merged)

    def merge_all(self, launches: Iterable[Launch]) -> list[Launch]:
        return list(filter(None, map(self.merge, sorted(launches, key=lambda launch: launch.heard_at))))

    def _known(self, peer_id: str, report: Report) -> Launch | None:
        account = self._accounts.get(peer_id)
        return account.launches.get(report.launch) if account else None

    def _enter(self, launch: Launch) -> Launch | None:
        account = self._accounts.get(launch.peer_id)
        if account is None or launch.report.launch not in account.launches:
            full = self._launches >= MAX_LAUNCHES or (account is None and len(self._accounts) >= MAX_PEERS)
            if full or (account is not None and len(account.launches) >= MAX_LAUNCHES_OF_ONE):
                self.turned_away = self.turned_away + 1
                self.overflowed = self.overflowed or full
                return None
            self._launches += 1
            account = self._accounts[launch.peer_id] = account or Account(launch)
        account.enter(launch)
        if launch.report.stock_id is not None and is_stock(launch.report.stock_id):
            self.stock_ids.add(launch.report.stock_id)
        return launch


def _next_launch(known: Launch | None, peer_id: str, report: Report, heard_at: float) -> Launch:
    """`known`, updated by `report`. Work comes in lumps, so a rise is spread over its gap plus the rates' horizon."""
    samples = report.samples_total - (known.report.samples_total if known else 0)
    tokens = (report.tokens_total or 0) - ((known.report.tokens_total or 0) if known else 0)
    advanced_at = known.advanced_at if known else report.started_at
    claimed = report.metrics.samples_per_second if report.metrics else 0.0, report.tokens_per_second or 0.0
    seen = known.seen_rates if known else (0.0, 0.0)
    if samples > 0 or tokens > 0:
        if advanced_at is not None:
            span = max(0.0, report.sent_at - advanced_at) + HORIZON_IN_PERIODS * report.period
            seen = higher(seen, (samples / span, tokens / span))
        advanced_at = report.sent_at
    worked = known is None or samples > 0 or tokens > 0 or _step(report) != _step(known.report)
    losses = known.losses if known else ()
    if worked and report.metrics and (loss := report.metrics.mean_loss) is not None:
        losses = (*losses[1 - LOSSES_KEPT :], loss)
    return Launch(
        peer_id=peer_id,
        report=report,
        heard_at=heard_at,
        advanced_at=advanced_at,
        claimed_rates=higher(known.claimed_rates, claimed) if known else claimed,
        seen_rates=seen,
        went_back=samples < 0 or tokens < 0 or (known is not None and known.went_back),
        rested=report.rested or (known is not None and _still_rests(known, report, worked)),
        losses=losses,
    )


def _step(report: Report) -> int | None:
    return report.metrics.step if report.metrics else None


def _still_rests(known: Launch, report: Report, worked: bool) -> bool:
    """Whether the step and loss are stale, as in the first report after a sleep. Stock trainers' gaps mean nothing."""
    if _slept(known.report, report) and not is_stock(known.peer_id):
        return True
    is_back = worked and (report.state == "training" or _step(report) != _step(known.report))
    return known.rested and not is_back


def _slept(before: Report, after: Report) -> bool:
    """Whether the peer's clock ran on while it wrote no reports. Reports that we only missed show in `sequence`."""
    reports = after.sequence - before.sequence + MISSED_REPORTS
    return after.sent_at - before.sent_at > reports * max(before.period, after.period) + _LEAST_SLEEP
