"""Tells the leading coordinator how much work a peer has, and sends it when it is called for."""

import secrets
import time
from collections import Counter

from loguru import logger

from swarmpulse.schemas.chain import PART_SIZE
from swarmpulse.schemas.checks import EXPLANATIONS, FAILED_CHECKS
from swarmpulse.schemas.rounds import RoundPoll, RoundState, UploadPart
from swarmpulse.swarm.core.failover import leader
from swarmpulse.swarm.dht.round_calls import upload_part
from swarmpulse.swarm.network.blob_fetcher import Patience
from swarmpulse.swarm.network.membership import Membership
from swarmpulse.swarm.runtime.activities import Activities
from swarmpulse.swarm.runtime.waiting import wait_until
from swarmpulse.swarm.runtime.worker import Worker
from swarmpulse.swarm.sync.sparse.coordinators import RoundWatcher
from swarmpulse.swarm.sync.sparse.error_buffer import ErrorBuffer
from swarmpulse.swarm.sync.sparse.probation import Probation
from swarmpulse.swarm.sync.sparse.updates import Update, pack_update

_REMINDER_PERIOD = 2.0  # a coordinator forgets what was promised if it restarts
_RETRY_PAUSE = 0.25
_LONGEST_PAUSE = 4.0
_TOO_LATE = "the swarm had moved on too far since it was computed. If that goes on, try a smaller batch size"
_REASONS = {
    "stale": _TOO_LATE,
    "other_weights": _TOO_LATE,
    "replayed": "the coordinator restarted while it was on its way",
    "lost": "the coordinator stopped taking updates while it was on its way",
    "banned": "the organiser has banned this peer",
    "newcomer": "a new peer counts for half a step at most",
    **EXPLANATIONS,
}


class Uploader:
    """It works in the background. `nudge` it whenever the buffer or a coordinator's state has changed."""

    def __init__(self, member: Membership, watcher: RoundWatcher, buffer: ErrorBuffer, activities: Activities) -> None:
        self.working = True
        """Whether the coordinator may count on further work."""
        self.probation = Probation()
        self._member = member
        self._watcher = watcher
        self._buffer = buffer
        self._activities = activities
        self._answered: tuple[str, int] | None = None  # a session and a call
        self._reported = 0
        self._reported_at = 0.0
        self._flushing = self._sending = False
        self._drops: Counter[str] = Counter()
        self._patience = Patience()
        self._worker = Worker("uploader", self._turn)

    def start(self) -> None:
        self._worker.start()

    @property
    def is_idle(self) -> bool:
        return not self._buffer.pending_samples and not self._sending

    def poll(self, pending: int | None = None) -> RoundPoll:
        return RoundPoll(signer=self._member.identity.id, working=self.working, pending=pending)

    def nudge(self) -> None:
        self._worker.nudge()

    def flush(self) -> None:
        """From now on, send without waiting for a call."""
        self._flushing = True
        self.nudge()

    def tell_of_drop(self, samples: int, reason: str) -> None:
        """At the first, and then ever more seldom."""
        self._drops[reason] += 1
        if self._drops[reason].bit_count() == 1:
            why = _REASONS.get(reason, f"the coordinator refused it ({reason})")
            logger.warning("Work on {:,} samples went into no step: {}.", samples, why)

    def close(self) -> None:
        self._worker.close()

    def _turn(self) -> float:
        if (leading := self.leading()) is None:
            return _REMINDER_PERIOD
        contact, state = leading
        if self._answered is None or self._answered[0] != state.session:
            self._answered = state.session, state.call
        self.probation.hear(state.left_out)
        if state.call > self._answered[1] and state.room == 0:
            self._answered = state.session, state.call
        if state.call > self._answered[1] or self._flushing or state.left_out:
            self._answer_call(contact, state)
        pending = self._buffer.pending_samples
        growth = pending - self._reported
        period = _REMINDER_PERIOD if not growth else 0 if 0 < state.missing <= growth else state.interval
        if (pending or growth) and time.monotonic() >= self._reported_at + period:
            self._reported_at = time.monotonic()
            self._reported = pending
            self._watcher.ask(contact, self.poll(pending))
        return self._reported_at + period - time.monotonic() if pending else _REMINDER_PERIOD

    def leading(self) -> tuple[str, RoundState] | None:
        """The coordinator that takes updates now, if any."""
        states = self._watcher.states()
        contact = leader(states)
        return (contact, states[contact]) if contact and states[contact].duty == "leading" else None

    def _answer_call(self, contact: str, state: RoundState) -> None:
        self._sending = True
        try:
            if update := self._buffer.take():
                self._reported = 0
                with self._activities.during("transferring"):
                    verdict = self._send(contact, state.session, update)
                if state.left_out:  # what is left over may be what fails
                    self._buffer.clear()
                    self.probation.rest()
                elif verdict not in ("accepted", "ended", FAILED_CHECKS):
                    self.tell_of_drop(update.samples, verdict)
        finally:
            self._sending = False
            self._buffer.in_flight = ()
        # A call that came meanwhile was for those who had something then.
        latest = self._watcher.states().get(contact, state)
        self._answered = latest.session, latest.call

    def _send(self, contact: str, session: str, update: Update) -> str:
        """The verdict. It resumes after any failure."""
        raw = pack_update(update, self._member.identity, session)
        name = secrets.token_hex(8)
        offset = 0
        pause = _RETRY_PAUSE
        flow = self._member.node.traffic.up
        while not wait_until(lambda: self._worker.closing, flow.delay):
            began = time.monotonic()
            content = raw[offset : offset + PART_SIZE]
            part = UploadPart(upload=name, size=len(raw), offset=offset)
            answer = upload_part(self._member.node, contact, part, content, self._patience.timeout)
            self._patience.note(time.monotonic() - began)
            if answer is None:
                time.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
            else:
                pause = _RETRY_PAUSE
                flow.add(len(content), began)
                if answer.verdict is not None:
                    return answer.verdict
                offset = min(answer.received, len(raw))
            states = self._watcher.states()
            if leader(states) not in (contact, None) or (contact in states and states[contact].session != session):
                return "lost"
        return "ended"
