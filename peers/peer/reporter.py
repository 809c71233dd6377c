"""What a peer has done and is doing, kept in memory until the publisher asks for it."""

import math
import secrets
import time
from collections.abc import Mapping
from typing import NamedTuple, SupportsFloat

from pydantic import TypeAdapter, ValidationError

from swarmpulse.peers.loop.tally import Tally
from swarmpulse.peers.peer.usage import UsageMeter
from swarmpulse.schemas.admission import Pass, VolunteerProof
from swarmpulse.schemas.base import MAX_MAGNITUDE
from swarmpulse.schemas.report import (
    MAX_USER_METRICS,
    RUN_PAUSED,
    Averaging,
    Connection,
    Ending,
    Evaluation,
    PeerState,
    Report,
    UserMetrics,
)
from swarmpulse.schemas.spec import DEFAULT_REPORT_PERIOD, RunSpec
from swarmpulse.swarm.runtime.traffic import Traffic
from swarmpulse.swarm.runtime.version import VERSION
from swarmpulse.swarm.sync.weight_sync import SyncStatus
from swarmpulse.swarm.sync.work_account import WorkAccount

_LONGEST_FAILURE = 200
_USER_METRICS: TypeAdapter[UserMetrics] = TypeAdapter(UserMetrics)


class SyncFacts(NamedTuple):
    """What a peer that shares weights adds to its report."""

    status: SyncStatus
    averaging: Averaging
    busy_share: float | None


class Reporter:
    """Holds what a peer will say about itself, and builds each report from that and the loop's counts."""

    def __init__(self, tally: Tally, name: str | None) -> None:
        self.device: str | None = None
        self.admission: Pass | None = None
        self.stock_id: str | None = None
        self.pause_reason: str | None = None
        self.obeyed = self.saved = 0
        self.follows: str | None = None
        self.started_at: float | None = None
        self.ending: Ending | None = None
        self.failure: str | None = None
        self.traffic: Traffic | None = None
        self.usage: UsageMeter | None = None
        self.connection: Connection | None = None
        self.volunteer: VolunteerProof | None = None
        self.account: WorkAccount | None = None
        self._tally = tally
        self._name = name
        self._evaluation: Evaluation | None = None
        self._user_metrics: dict[str, float] = {}
        self._launch = secrets.token_hex(8)
        self._sequence = 0
        self._batches_at_rest: int | None = None

    def add_evaluation(self, loss: float, samples: int) -> None:
        with self._tally.current() as state:
            state.end_evaluation(loss)
            self._evaluation = Evaluation(step=state.step, loss=loss, samples=samples) if _is_reportable(loss) else None

    def add_metrics(self, metrics: Mapping[str, SupportsFloat]) -> None:
        """Set custom metrics for the next reports. A value that is not finite withdraws its metric."""
        merged = self._user_metrics | {name: float(value) for name, value in metrics.items()}
        try:
            self._user_metrics = _USER_METRICS.validate_python({k: v for k, v in merged.items() if _is_reportable(v)})
        except ValidationError:
            raise ValueError(
                f"A peer reports up to {MAX_USER_METRICS} metrics, each named with up to 32 letters, digits or _./-, "
                f"but these are {list(merged)!r:.400}"
            ) from None

    def compose(
        self,
        state: PeerState,
        spec: RunSpec | None,
        sync: SyncFacts | None,
        periodic: bool,
        sent_at: float,
        *,
        sent: bool = True,
    ) -> Report:
        period = spec.period if spec else DEFAULT_REPORT_PERIOD
        has_weights = sync is None or sync.status.has_weights
        if state == "training" and sync is not None and (sync.status.downloading or not has_weights):
            state = "syncing"
        usage, device_in_use = self.usage.read(periodic=periodic) if self.usage else (None, None)
        device = self.device or device_in_use
        with self._tally.current() as meter:
            self._sequence += sent
            now = time.monotonic()
            meter.set_period(period)
            if state == "paused" and self.pause_reason != RUN_PAUSED:
                self._batches_at_rest = meter.batches
            report = Report(
                launch=self._launch,
                sequence=self._sequence,
                sent_at=round(sent_at, 3),
                started_at=self.started_at and round(self.started_at, 3),
                period=period,
                state=state,
                pause_reason=self.pause_reason if state == "paused" else None,
                rested=self._batches_at_rest == meter.batches,
                instance=spec.instance if spec else None,
                name=self._name or (self.admission.grant.name if self.admission else None),
                device=device[:64] if device else None,
                admission=self.admission,
                averaging=sync.averaging if sync else None,
                busy_share=round(sync.busy_share, 4) if sync and sync.busy_share else None,
                bytes_sent=self.traffic.up.total if self.traffic else None,
                bytes_received=self.traffic.down.total if self.traffic else None,
                stock_id=self.stock_id,
                metrics=meter.metrics(now) if has_weights else None,
                samples_total=meter.samples_total,
                tokens_total=meter.tokens_total,
                work=self.account.work if self.account else None,
                steps_per_second=meter.steps.per_second(now),
                tokens_per_second=meter.tokens.per_second(now),
                evaluation=self._evaluation,
                user_metrics=self._user_metrics or None,
                usage=usage,
                version=VERSION,
                connection=self.connection,
                volunteer=self.volunteer,
                obeyed=self.obeyed,
                follows=self.follows,
                saved=self.saved,
                ending=self.ending,
                failure=self.failure and self.failure[:_LONGEST_FAILURE],
            )
            if periodic:
                meter.close_window()
        return report


def _is_reportable(value: float) -> bool:
    return math.isfinite(value) and abs(value) <= MAX_MAGNITUDE
