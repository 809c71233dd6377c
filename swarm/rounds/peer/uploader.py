"""Tells the leading coordinator how much work a peer has, and sends it when it is called for."""

import secrets
import time
from dataclasses import dataclass, field

from swarmpulse.schemas.chain import PART_SIZE
from swarmpulse.schemas.checks import EXPLANATIONS, FAILED_CHECKS
from swarmpulse.schemas.rounds import RoundPoll, RoundState, UploadPart, UploadState
from swarmpulse.schemas.task import OptimizerWish
from swarmpulse.schemas.work import DROP_CAUSES
from swarmpulse.swarm.control.failover import leader
from swarmpulse.swarm.network.blob_fetcher import AdaptiveTimeout
from swarmpulse.swarm.network.membership import Membership
from swarmpulse.swarm.rounds.calls import upload_part
from swarmpulse.swarm.rounds.peer.error_buffer import ErrorBuffer
from swarmpulse.swarm.rounds.peer.probation import Probation
from swarmpulse.swarm.rounds.updates import Update, pack_update
from swarmpulse.swarm.rounds.watcher import RoundWatcher
from swarmpulse.swarm.runtime.activities import Activities
from swarmpulse.swarm.runtime.waiting import wait_until
from swarmpulse.swarm.runtime.worker import Worker
from swarmpulse.swarm.sync.work_account import WorkAccount

TOO_LATE = f"{DROP_CAUSES['stale']}. If that goes on, try a smaller batch size"
_REMINDER_PERIOD = 2.0  # a coordinator forgets what was promised if it restarts
_RETRY_PAUSE = 0.25
_LONGEST_PAUSE = 4.0


@dataclass
class _InFlight:
    """An update that has been taken from the error buffer and has had no verdict yet."""

    update: Update
    nonce: str = field(default_factory=lambda: secrets.token_hex(8))
    state_when_sent: RoundState | None = None
    """The coordinator's state when the last part was sent. From then on the update may have been accepted."""

    def may_count_twice(self, state: RoundState) -> bool:
        """Whether a resend could count twice: a restarted coordinator only knows the updates in its open step.

        A step that has closed since can hold the update only if the coordinator's count of our samples has risen.
        """
        then = self.state_when_sent
        if then is None or then.session == state.session:
            return False
        return then.head.step != state.head.step and state.taken > then.taken


class Uploader:
    """Reports progress and uploads updates in a thread. `nudge` it when the buffer or a coordinator's state changes.

    An update is resent until it has a verdict, whatever fails meanwhile, and whichever coordinator leads by then.
    """

    def __init__(
        self,
        member: Membership,
        watcher: RoundWatcher,
        buffer: ErrorBuffer,
        account: WorkAccount,
        activities: Activities,
    ) -> None:
        self.working = True
        """Whether the coordinator may count on further work."""
        self.flushing = False
        """Whether to send without waiting for a call."""
        self.finished = False
        self.wish: OptimizerWish | None = None
        self.delivered_after: int | None = None
        """The head's step when the last update was sent, or None if none of that update was accepted."""
        self.progressed_at = 0.0
        self.probation = Probation()
        self._member = member
        self._watcher = watcher
        self._buffer = buffer
        self._account = account
        self._activities = activities
        self._answered: tuple[str, int] | None = None  # the session and the number of the last call answered
        self._reported = 0
        self._reported_at = 0.0
        self._reported_done = False
        self._is_taking = False
        self._in_flight: _InFlight | None = None
        self._patience = AdaptiveTimeout()
        self._worker = Worker("uploader", self._turn)

    def start(self) -> None:
        self._worker.start()

    @property
    def is_idle(self) -> bool:
        return not self._buffer.pending_samples and not self._is_taking and self._in_flight is None

    def poll(self, pending: int | None = None) -> RoundPoll:
        has_work = not self.is_idle and not self._worker.closing
        finished = self.finished and not self._worker.closing
        signer = self._member.identity.id
        return RoundPoll(signer=signer, working=self.working, pending=pending, has_work=has_work, finished=finished)

    def nudge(self) -> None:
        self._worker.nudge()

    def close(self) -> None:
        self._worker.close()

    def _turn(self) -> float:
        if (leading := self._watcher.active_leader()) is None:
            return _REMINDER_PERIOD
        contact, state = leading
        if self._answered is None or self._answered[0] != state.session:
            self._answered = state.session, state.call
        self.probation.hear(state.left_out)
        if state.call > self._answered[1] and state.room == 0:
            self._answered = state.session, state.call
        cannot_wait = self.flushing or state.mode == "closing" or state.left_out or self._buffer.is_full
        if state.call > self._answered[1] or cannot_wait or self._in_flight:
            self._answer_call(contact, state)
        pending = self._buffer.pending_samples
        growth = pending - self._reported
        is_done = not self.working and self.is_idle
        period = _REMINDER_PERIOD if not growth else 0 if 0 < state.missing <= growth else state.interval
        is_due = (pending or growth) and time.monotonic() >= self._reported_at + period
        if is_due or is_done > self._reported_done:
            self._reported_at = time.monotonic()
            self._reported = pending
            self._watcher.ask(contact, self.poll(pending))
        self._reported_done = is_done
        return self._reported_at + period - time.monotonic() if pending else _REMINDER_PERIOD

    def _answer_call(self, contact: str, state: RoundState) -> None:
        self._is_taking = True
        try:
            if self._in_flight is None and (update := self._buffer.take()):
                self._in_flight = _InFlight(update._replace(wish=self.wish))
                self._reported = 0
        finally:
            self._is_taking = False
        if self._in_flight is not None:
            self.progressed_at = time.monotonic()
            with self._activities.during("transferring"):
                answer = self._send(contact, state, self._in_flight)
            if answer is None:
                return
            self._settle(self._in_flight.update.samples, answer, state)
            self._in_flight = None
            self._buffer.in_flight = ()
        # Skip any call that came during the upload: it was meant for the peers that had pending work then.
        latest = self._watcher.states().get(contact, state)
        self._answered = latest.session, latest.call

    def _send(self, contact: str, state: RoundState, in_flight: _InFlight) -> UploadState | None:
        """Upload in parts, resuming after failures. Returns the verdict, or None to try another coordinator."""
        if in_flight.may_count_twice(state):
            return UploadState(received=0, verdict="replayed")
        raw = pack_update(in_flight.update, self._member.identity, state.session, in_flight.nonce)
        name = secrets.token_hex(8)
        offset = 0
        pause = _RETRY_PAUSE
        flow = self._member.node.traffic.up
        while not wait_until(lambda: self._worker.closing, flow.delay):
            began = time.monotonic()
            content = raw[offset : offset + PART_SIZE]
            if offset + PART_SIZE >= len(raw):
                in_flight.state_when_sent = self._watcher.states().get(contact, state)
            part = UploadPart(upload=name, size=len(raw), offset=offset, session=state.session)
            answer = upload_part(self._member.node, contact, part, content, self._patience.timeout)
            self._patience.note(time.monotonic() - began)
            if answer is None:
                time.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
            else:
                pause = _RETRY_PAUSE
                flow.add(len(content), began)
                self.progressed_at = time.monotonic()
                if answer.verdict == "lost":  # the coordinator has stopped taking updates, and did not take this one
                    in_flight.state_when_sent = None
                    return None
                if answer.verdict is not None:
                    return answer
                offset = min(answer.received, len(raw))
            states = self._watcher.states()
            is_restarted = contact in states and states[contact].session != state.session
            if leader(states) not in (contact, None) or is_restarted:
                return None
        return None

    def _settle(self, samples: int, answer: UploadState, state: RoundState) -> None:
        """Book an update's samples. `replayed` counts as delivered; the coordinator's count shows if it was not."""
        verdict = answer.verdict or ""
        counted = samples if verdict in ("accepted", "replayed") else min(samples, answer.counted)
        self._account.deliver(counted)
        self.delivered_after = state.head.step if counted else None
        if verdict in ("stale", "other_weights"):
            self._account.drop(samples - counted, "stale", TOO_LATE)
        elif verdict in EXPLANATIONS:
            cause = "dealt_again" if verdict == "undealt" and self._buffer.in_flight else FAILED_CHECKS
            self._account.drop(samples - counted, cause, EXPLANATIONS[verdict] if cause == FAILED_CHECKS else None)
        else:
            self._account.drop(samples - counted, verdict if verdict in DROP_CAUSES else "refused")
        if state.left_out:  # the remainder in the error buffer may be what fails the checks
            self._account.drop(self._buffer.clear(), FAILED_CHECKS)
            self.probation.rest()
