"""One peer's entry in the ledger: its launches, and the totals and status row derived from them."""

from collections import Counter
from typing import Literal

from swarmpulse.schemas.ledger import Launch
from swarmpulse.schemas.report import PeerState, Report, Usage
from swarmpulse.schemas.status import PeerStatus

Pair = tuple[float, float]

MISSED_REPORTS = 3
CLOCK_TOLERANCE = 3.0  # what hivemind allows between two nodes
STOCK_FLAGS = ["cannot_obey", "estimated_total"]
_DELIVERY_TIME = 1.0
_NO_USAGE = Usage()


def is_stock(peer_id: str) -> bool:
    """Whether this is a stock hivemind trainer's ID: the hash of an RSA key, where ours hold an Ed25519 key."""
    return peer_id.startswith("Qm")


def higher(one: Pair, other: Pair) -> Pair:
    if one[0] >= other[0] and one[1] >= other[1]:
        return one
    return max(one[0], other[0]), max(one[1], other[1])


class Account:
    """One peer's launches, totals and status row. They are computed once per report, as every refresh reads them."""

    __slots__ = (
        *("claimed_rates", "heard_at", "id", "latest", "launches", "lost_row", "overclaims", "overdue_at", "row"),
        *("samples", "seen_rates", "steps_per_second", "tokens", "tokens_per_second", "unusual", "weight", "went_back"),
        *("delivered", "dropped", "held"),
    )

    def __init__(self, first: Launch) -> None:
        self.id = first.peer_id
        self.latest = first
        self.launches: dict[str, Launch] = {}
        self.samples = 0
        self.tokens: int | None = None
        self.claimed_rates = self.seen_rates = (0.0, 0.0)
        self.went_back = False
        self.delivered = self.held = 0
        self.dropped: Counter[str] | None = None  # None until a report has included `work`

    def state(self, now: float) -> PeerState | Literal["lost"]:
        return self.row.state if now <= self.overdue_at or self.row.state == "left" else "lost"

    def enter(self, launch: Launch) -> None:
        new = launch.report
        latest = self.latest
        known = self.launches.get(new.launch)
        self.launches[new.launch] = launch
        self.samples += new.samples_total - (known.report.samples_total if known else 0)
        if new.tokens_total is not None or self.tokens is not None:
            counted = (known.report.tokens_total or 0) if known else 0
            self.tokens = (self.tokens or 0) + (new.tokens_total or 0) - counted
        if known is not None:
            self._count_work(known.report, -1)
        self._count_work(new, 1)
        self.claimed_rates = higher(self.claimed_rates, launch.claimed_rates)
        self.seen_rates = higher(self.seen_rates, launch.seen_rates)
        self.went_back |= launch.went_back
        # The sender's clock orders its launches, unless it has stepped back and only an "earlier" one still reports.
        if (
            known is latest
            or new.sent_at >= latest.report.sent_at
            or launch.heard_at > latest.heard_at + CLOCK_TOLERANCE
        ):
            self.latest = launch
        self._refresh_row()

    def _count_work(self, report: Report, sign: int) -> None:
        if (work := report.work) is None:
            self.delivered += sign * report.samples_total
            return
        self.delivered += sign * work.delivered
        self.held += sign * work.held
        self.dropped = Counter() if self.dropped is None else self.dropped
        for cause, samples in work.dropped.items():
            self.dropped[cause] += sign * samples

    def _refresh_row(self) -> None:
        report = self.latest.report
        self.heard_at = self.latest.heard_at
        metrics = report.metrics
        state = report.state
        averaging = report.averaging
        usage = report.usage or _NO_USAGE
        user_metrics = report.user_metrics
        self.overdue_at = self.heard_at + MISSED_REPORTS * report.period + _DELIVERY_TIME
        # The weight in the run's mean loss: samples or, for a peer that reports none, batches.
        self.weight = metrics.samples_accumulated or metrics.mini_steps if metrics else 0
        self.overclaims = metrics is not None and metrics.samples_accumulated > report.samples_total
        self.steps_per_second = report.steps_per_second
        self.tokens_per_second = report.tokens_per_second
        self.unusual = bool(averaging or report.evaluation or user_metrics)
        self.lost_row: PeerStatus | None = None
        self.row = PeerStatus(  # the row to show while the peer is neither lost nor flagged
            id=self.id,
            name=report.name,
            state=state,
            pause_reason=report.pause_reason if state == "paused" else None,
            ending=report.ending,
            device=report.device,
            step=metrics.step if metrics else None,
            loss=metrics.mean_loss if metrics else None,
            samples_per_second=metrics.samples_per_second or None if metrics and state == "training" else None,
            samples_total=self.samples,
            tokens_total=self.tokens,
            busy_share=report.busy_share,
            bytes_sent=report.bytes_sent,
            bytes_received=report.bytes_received,
            last_report_at=self.heard_at,
            invited_as=report.admission.grant.name if report.admission else None,
            failed_rounds=averaging.failed_rounds if averaging else None,
            rested=self.latest.rested,
            obeyed=report.obeyed,
            follows=report.follows,
            saved=report.saved,
            user_metrics=user_metrics,
            activity=usage.activity if state != "left" else None,
            computing_share=usage.computing,
            waiting_share=usage.waiting,
            transferring_share=usage.transferring,
            resting_share=usage.resting,
            memory_bytes=usage.memory_bytes,
            gpu_memory_bytes=usage.gpu_memory_bytes,
            gpu_temperature=usage.gpu_temperature,
            version=report.version,
            connection=report.connection,
            failure=report.failure,
            volunteer=report.volunteer.id if report.volunteer else None,
            flags=STOCK_FLAGS * is_stock(self.id),
        )
        if self.dropped is not None:  # these are the peer's own claims, which `with_work` reconciles
            self.row.samples_delivered = self.delivered
            self.row.samples_pending = report.work.held if report.work else 0
            self.row.samples_dropped = dict(self.dropped + Counter(left=self.held - self.row.samples_pending))
