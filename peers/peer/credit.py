"""Am I counted? The coordinator's answer, in the volunteer's log. It also keeps the peer on the swarm's time."""

import math
import random
import time

from loguru import logger

from swarmpulse.peers.peer.membership import Membership
from swarmpulse.schemas.spec import DEFAULT_REPORT_PERIOD
from swarmpulse.schemas.status import Standing
from swarmpulse.swarm.addresses import peer_id_in
from swarmpulse.swarm.core.account import CLOCK_TOLERANCE
from swarmpulse.swarm.core.doubt import DOUBTS
from swarmpulse.swarm.core.durations import format_duration
from swarmpulse.swarm.core.load import load_for
from swarmpulse.swarm.standings import open_standing
from swarmpulse.swarm.worker import Worker

_SILENCES_BEFORE_WARNING = 3
_PERIODS_BETWEEN_QUESTIONS = 2


class Credit:
    """It logs a new standing at most every `log_period` seconds."""

    def __init__(self, member: Membership, log_period: float) -> None:
        self.standing: Standing | None = None
        self._member, self._log_period = member, log_period
        self._began, self._logged_at, self._silences = time.monotonic(), -math.inf, 0
        self._clock_is_off = self._banned = False
        self._worker = Worker("credit check", self._turn)
        self._worker.start(after=self._period())

    def close(self) -> None:
        self._worker.close()

    def ask(self) -> Standing | None:
        """The answer of the first coordinator that gives one."""
        member = self._member
        for signer, contact in member.follower.coordinators.items():
            raw = member.node.ask_standing(contact, member.identity.id)
            if standing := open_standing(raw, member.run.run_id, signer, member.identity.id, member.clock.now()):
                return standing
        return None

    def receipt(self, samples: int, delivered: bool) -> str:
        text = f"Receipt: {samples:,} samples in {format_duration(time.monotonic() - self._began)}"
        text += ", all reported." if delivered else ". No node confirmed the last report, so its part may go uncounted."
        if self.standing is None or self.standing.rank is None:
            return f"{text} No coordinator has acknowledged them yet."
        return f"{text} At the coordinator's last count you had {_place(self.standing)}. Thank you!"

    def _period(self) -> float:
        spec = self._member.follower.orders.spec
        return spec.period if spec else DEFAULT_REPORT_PERIOD

    def _turn(self) -> float:
        self._align_clock()
        spec = self._member.follower.orders.spec
        was_banned, self._banned = self._banned, spec is not None and self._member.identity.id in spec.banned
        if self._banned:
            if not was_banned:
                logger.warning(
                    "The organiser has banned this peer, so its work is not counted. You may want to end it."
                )
            return self._period()
        standing, least_pause = self.ask(), load_for(spec, volunteer=True).least_pause * random.uniform(0.5, 1.5)
        if standing is None or standing.rank is None:
            self._silences += 1
            if self._silences == _SILENCES_BEFORE_WARNING:
                logger.warning(
                    "No coordinator has acknowledged this peer {}. Training goes on; its reports wait in the swarm.",
                    "lately" if self.standing else "yet",
                )
            return self._period() if self._silences < _SILENCES_BEFORE_WARNING else max(self._period(), least_pause)
        if self._silences >= _SILENCES_BEFORE_WARNING or time.monotonic() - self._logged_at >= self._log_period:
            self._logged_at = time.monotonic()
            logger.info("{} You: {}.", _run(standing), _place(standing))
        if set(standing.flags) & set(DOUBTS) - set(self.standing.flags if self.standing else ()):
            logger.warning("The coordinator does not believe this peer's counts. If they are true, tell the organiser.")
        self.standing, self._silences = standing, 0
        return max(_PERIODS_BETWEEN_QUESTIONS * self._period(), least_pause)

    def _align_clock(self) -> None:
        member, clock = self._member, self._member.clock
        for source in [*member.follower.coordinators.values(), *map(peer_id_in, member.seeds[:2])]:
            asked_at = clock.now()
            if (hello := member.node.hello(source)) is not None and hello.time is not None:
                clock.align(hello.time, asked_at)
                break
        was_off, self._clock_is_off = self._clock_is_off, abs(clock.local_error()) > 2 * CLOCK_TOLERANCE
        if self._clock_is_off and not was_off:
            logger.warning(
                "This machine's clock is {:+.0f} s from the swarm's. Reports still count, but averaging fails until "
                "it is set. Switch on network time (NTP).",
                clock.local_error(),
            )


def _run(standing: Standing) -> str:
    parts = [f"{standing.active_peers:,} active"]
    parts += [f"step {standing.step:,}"] if standing.step is not None else []
    parts += [f"loss {standing.loss:.4g}"] if standing.loss is not None else []
    parts += [f"{standing.progress:.0%} done"] if standing.progress is not None else []
    parts += [f"ETA {format_duration(standing.eta_seconds)}"] if standing.eta_seconds is not None else []
    return f"The run: {', '.join(parts)}."


def _place(standing: Standing) -> str:
    share = f" ({standing.share:.1%})" if standing.share is not None else ""
    return f"{standing.samples_total or 0:,} samples{share}, rank {standing.rank} of {standing.contributors:,}"
