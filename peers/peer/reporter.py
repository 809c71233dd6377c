"""What a peer has done and is doing, kept in memory until the publisher asks for it."""

import math
import secrets
import time
from collections.abc import Mapping
from typing import SupportsFloat

from pydantic import TypeAdapter, ValidationError

from swarmpulse.peers.guards.tally import Tally
from swarmpulse.schemas.admission import Pass
from swarmpulse.schemas.base import MAX_MAGNITUDE
from swarmpulse.schemas.report import MAX_USER_METRICS, Averaging, Ending, Evaluation, PeerState, Report, UserMetrics
from swarmpulse.schemas.spec import DEFAULT_REPORT_PERIOD, RunSpec

_USER_METRICS: TypeAdapter[UserMetrics] = TypeAdapter(UserMetrics)


class Reporter:
    def __init__(self, tally: Tally, name: str | None) -> None:
        self.device: str | None = None
        self.admission: Pass | None = None
        self.stock_id: str | None = None
        self.pause_reason: str | None = None
        self.obeyed = self.saved = 0
        self.started_at: float | None = None
        self.ending: Ending | None = None
        self._tally, self._name = tally, name
        self._evaluation: Evaluation | None = None
        self._user_metrics: dict[str, float] = {}
        self._launch, self._sequence = secrets.token_hex(8), 0

    def add_evaluation(self, loss: float, samples: int) -> None:
        with self._tally.current() as state:
            state.end_evaluation(loss)
            self._evaluation = Evaluation(step=state.step, loss=loss, samples=samples) if _travels(loss) else None

    def add_metrics(self, metrics: Mapping[str, SupportsFloat]) -> None:
        """A value that is not finite withdraws its metric."""
        merged = self._user_metrics | {name: float(value) for name, value in metrics.items()}
        try:
            self._user_metrics = _USER_METRICS.validate_python({k: v for k, v in merged.items() if _travels(v)})
        except ValidationError:
            raise ValueError(
                f"A peer reports up to {MAX_USER_METRICS} metrics, each named with up to 32 letters, digits or _./-, "
                f"but these are {list(merged)!r:.400}"
            ) from None

    def compose(
        self, state: PeerState, spec: RunSpec | None, averaging: Averaging | None, periodic: bool, sent_at: float
    ) -> Report:
        period = spec.period if spec else DEFAULT_REPORT_PERIOD
        with self._tally.current() as meter:
            self._sequence += 1
            now = time.monotonic()
            meter.set_period(period)
            report = Report(
                launch=self._launch,
                sequence=self._sequence,
                sent_at=round(sent_at, 3),
                started_at=self.started_at and round(self.started_at, 3),
                period=period,
                state=state,
                pause_reason=self.pause_reason if state == "paused" else None,
                instance=spec.instance if spec else None,
                name=self._name or (self.admission.grant.name if self.admission else None),
                device=self.device[:64] if self.device else None,
                admission=self.admission,
                averaging=averaging,
                stock_id=self.stock_id,
                metrics=meter.metrics(now),
                samples_total=meter.samples_total,
                tokens_total=meter.tokens_total,
                steps_per_second=meter.steps.per_second(now),
                tokens_per_second=meter.tokens.per_second(now),
                evaluation=self._evaluation,
                user_metrics=self._user_metrics or None,
                obeyed=self.obeyed,
                saved=self.saved,
                ending=self.ending,
            )
            if periodic:
                meter.close_window()
        return report


def _travels(value: float) -> bool:
    return math.isfinite(value) and abs(value) <= MAX_MAGNITUDE
