"""Logs the coordinator's count of this peer's work, and keeps the peer's clock on the swarm's time."""

import math
import random
import time

from loguru import logger

from swarmpulse.schemas.durations import format_duration
from swarmpulse.schemas.spec import DEFAULT_REPORT_PERIOD
from swarmpulse.schemas.status import Standing
from swarmpulse.schemas.work import Work, causes_in_words
from swarmpulse.swarm.control.load import load_for
from swarmpulse.swarm.metrics.account import CLOCK_TOLERANCE
from swarmpulse.swarm.metrics.plausibility import IMPLAUSIBLE_FLAGS
from swarmpulse.swarm.network.membership import Membership
from swarmpulse.swarm.protocol.addresses import peer_id_in
from swarmpulse.swarm.runtime.worker import Worker

_SILENCES_BEFORE_WARNING = 3
_PERIODS_BETWEEN_QUESTIONS = 2


class StandingPoller:
    """Asks the coordinator how this peer stands, in the background, and logs it at most every `log_period` seconds."""

    def __init__(self, member: Membership, log_period: float) -> None:
        self.standing: Standing | None = None
        self.is_banned = False
        self._member = member
        self._log_period = log_period
        self._began = time.monotonic()
        self._logged_at = -math.inf
        self._silences = 0
        self._clock_is_off = False
        self._worker = Worker("standing poller", self._turn)
        self._worker.start(after=self._period())

    def close(self) -> None:
        self._worker.close()

    def receipt(self, samples: int, delivered: bool, work: Work | None = None) -> str:
        text = f"Receipt: {samples:,} samples in {format_duration(time.monotonic() - self._began)}"
        if self.is_banned:
            return f"{text}. They do not count, because the organiser has banned this peer."
        text += ", all reported." if delivered else ". No node confirmed the last report, so its part may go uncounted."
        if work is not None and work.dropped:
            text += f" Dropped: {causes_in_words(work.dropped)}."
            if not work.delivered:
                return text
        if self.standing is None or self.standing.rank is None:
            return f"{text} No coordinator has acknowledged them yet."
        if work is not None and (counted := self.standing.samples_accepted) is not None and counted < work.delivered:
            text += f" The coordinator has taken {work.delivered:,}."  # its last count lags during a slow step
        return f"{text} At the coordinator's last count you had {place_of(self.standing)}. Thank you!"

    def _period(self) -> float:
        spec = self._member.orders.spec
        return spec.period if spec else DEFAULT_REPORT_PERIOD

    def _turn(self) -> float:
        self._align_clock()
        spec = self._member.orders.spec
        was_banned = self.is_banned
        self.is_banned = spec is not None and self._member.identity.id in spec.banned
        if self.is_banned:
            self.standing = None
            if not was_banned:
                logger.warning(
                    "The organiser has banned this peer, so its work is not counted. You may want to end it."
                )
            return self._period()
        standing = self._member.ask_standing()
        min_interval = load_for(spec, volunteer=True).min_interval * random.uniform(0.5, 1.5)
        if standing is None or standing.rank is None:
            self._silences += 1
            if self._silences == _SILENCES_BEFORE_WARNING:
                logger.warning(
                    "No coordinator has acknowledged this peer {}. Training goes on; its reports wait in the swarm.",
                    "lately" if self.standing else "yet",
                )
            return self._period() if self._silences < _SILENCES_BEFORE_WARNING else max(self._period(), min_interval)
        if self._silences >= _SILENCES_BEFORE_WARNING or time.monotonic() - self._logged_at >= self._log_period:
            self._logged_at = time.monotonic()
            logger.bind(periodic=True).info("The run: {}. You: {}.", progress_of(standing), place_of(standing))
        if set(standing.flags) & set(IMPLAUSIBLE_FLAGS) - set(self.standing.flags if self.standing else ()):
            logger.warning("The coordinator does not believe this peer's counts. If they are true, tell the organiser.")
        self.standing = standing
        self._silences = 0
        return max(_PERIODS_BETWEEN_QUESTIONS * self._period(), min_interval)

    def _align_clock(self) -> None:
        member = self._member
        clock = member.clock
        for source in [*member.subscriber.coordinators.values(), *map(peer_id_in, member.seeds[:2])]:
            asked_at = clock.now()
            if (hello := member.node.hello(source)) is not None and hello.time is not None:
                clock.align(hello.time, asked_at)
                break
        was_off = self._clock_is_off
        self._clock_is_off = abs(clock.local_error()) > 2 * CLOCK_TOLERANCE
        if self._clock_is_off and not was_off:
            logger.warning(
                "This machine's clock is {:+.0f} s from the swarm's. Reports still count, but averaging fails until "
                "it is set. Switch on network time (NTP).",
                clock.local_error(),
            )


def progress_of(standing: Standing) -> str:
    parts = [f"{standing.active_peers:,} active"]
    parts += [f"step {standing.step:,}"] if standing.step is not None else []
    parts += [f"loss {standing.loss:.4g}"] if standing.loss is not None else []
    parts += [f"{standing.progress:.0%} done"] if standing.progress is not None else []
    parts += [f"ETA {format_duration(standing.eta_seconds)}"] if standing.eta_seconds is not None else []
    return ", ".join(parts)


def place_of(standing: Standing) -> str:
    together = f" for your {standing.machines} machines" if standing.machines > 1 else ""
    share = f" ({standing.share:.1%}{together})" if standing.share is not None else ""
    accepted = standing.samples_accepted
    work = f"{standing.samples_total or 0:,} samples" if accepted is None else f"{accepted:,} samples in the model"
    return f"{work}{share}, rank {standing.rank} of {standing.contributors:,}"
