"""What a peer has done and is doing, kept in memory until the publisher asks for it."""

import math
import secrets
import threading
import time
from collections import deque

from swarmpulse.peers.peer.batches import Batch
from swarmpulse.schemas.report import Ending, PeerState, Report
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.swarm.core.meter import Meter

_DEFAULT_PERIOD: float = RunSpec.model_fields["report_period"].default


class Reporter:
    def __init__(self, name: str | None) -> None:
        self.name = name
        self.device: str | None = None
        self.averaging = False
        self.obeyed = 0
        self.ending: Ending | None = None
        self.non_finite_at: int | None = None
        """The first step whose loss was NaN or infinite."""
        self._meter = Meter(_DEFAULT_PERIOD)
        self._arriving: deque[Batch] = deque()
        self._launch, self._sequence = secrets.token_hex(8), 0
        self._lock = threading.Lock()  # never held across I/O or a wait for the GPU

    def add(self, batch: Batch) -> None:
        with self._lock:
            self._arriving.append(batch)
            self._count_arrived()

    def wait_for_device(self) -> None:
        for batch in list(self._arriving):
            batch.wait()
        with self._lock:
            self._count_arrived()

    def jump_to(self, step: int) -> None:
        with self._lock:
            self._meter.jump_to(step)

    def forget_pace(self) -> None:
        with self._lock:
            self._meter.forget_pace()

    def compose(self, state: PeerState, spec: RunSpec | None, periodic: bool) -> Report:
        period, meter = spec.report_period if spec else _DEFAULT_PERIOD, self._meter
        with self._lock:
            self._count_arrived()
            self._sequence += 1
            now = time.monotonic()
            meter.set_period(period)
            report = Report(
                launch=self._launch,
                sequence=self._sequence,
                sent_at=time.time(),
                period=period,
                state=state,
                instance=spec.instance if spec else None,
                name=self.name,
                device=self.device[:64] if self.device else None,
                averaging=self.averaging,
                metrics=meter.metrics(now),
                samples_total=meter.samples_total,
                tokens_total=meter.tokens_total,
                steps_per_second=meter.steps.per_second(now),
                tokens_per_second=meter.tokens.per_second(now),
                obeyed=self.obeyed,
                ending=self.ending,
            )
            if periodic:
                meter.close_window()
        return report

    def _count_arrived(self) -> None:
        while self._arriving and self._arriving[0].arrived():
            batch = self._arriving.popleft()
            loss, samples, tokens = batch.read()
            if loss is not None and not math.isfinite(loss):
                loss = None
                if self.non_finite_at is None:
                    self.non_finite_at = batch.step
            self._meter.add(batch.step, loss, samples, tokens, batch.at)
