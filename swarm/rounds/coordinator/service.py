"""The RPC handlers that peers call on a coordinator. They run in the DHT process; the main process does the math."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from swarmpulse.schemas.calls import DEAL, ROUND, UPLOAD
from swarmpulse.schemas.chain import Spans
from swarmpulse.schemas.rounds import (
    TAKES_UPDATES,
    CoordinatorMode,
    Deal,
    DealRequest,
    Head,
    RoundPoll,
    RoundState,
    UploadPart,
    UploadState,
)
from swarmpulse.schemas.status import OpenRound
from swarmpulse.swarm.dht.auth import Auth, Caller, Handler
from swarmpulse.swarm.protocol.records import encode
from swarmpulse.swarm.rounds.calls import LONG_POLL
from swarmpulse.swarm.rounds.coordinator.planner import PRESENCE, RoundPlanner
from swarmpulse.swarm.rounds.coordinator.upload_spool import Upload, UploadSpool
from swarmpulse.swarm.rounds.dealing.dealer import Dealer, LostShards

REPLICATION_TIMEOUT = 20.0
_LEASE = 120.0  # a main process that has posted nothing for this long is frozen, and peers should rest
_TIME_TO_CLAIM = 8.0  # for peers to redial, and name the sequences that they hold
_TICK = 0.25
_REVIEW_SHARE = 0.1  # the planner's share of the event loop's time, however many peers there are


class RoundFacts(NamedTuple):
    """The round's state, which the coordinator's main process decides and posts to the `RoundService`."""

    session: str
    head: Head
    attempt: int
    """A counter that rises whenever the open step is rebuilt from its journal."""
    mode: CoordinatorMode
    target: int
    max_update_size: int
    banned: frozenset[str]
    mirrors: list[str]
    spool: Path
    proven: frozenset[str]
    left_out: Mapping[str, str]
    lost: LostShards | None
    inherits: bool
    """Whether peers may hold sequences that an earlier process, or another coordinator, dealt them."""


class AcceptedWork(NamedTuple):
    """The positions in all steps so far, and each peer's samples in the closed steps and in the open one."""

    returned: Spans
    in_closed_steps: Mapping[str, int]
    in_open_step: Mapping[str, int]


class Inbox(NamedTuple):
    """What the main process collects from the `RoundService`: the next update to judge, and news of the peers."""

    update: Path | None
    anyone_works: bool
    work_is_due: bool
    """Whether any peer is working, or has samples to send."""
    anyone_has_finished: bool
    refused: Counter[str]
    others_work: bool = False
    assigned_to_others: Spans = ()
    """This and `others_work` are about all peers but the update's sender."""


class RoundService:
    """Answers polls, deals sequences and takes uploads, once facts have been posted."""

    def __init__(self, auth: Auth, is_coordinator: Callable[[Caller], bool]) -> None:
        self._auth = auth
        self._is_coordinator = is_coordinator
        self._facts: RoundFacts | None = None
        self._unreplicated: Head | None = None
        self._posted_at = self._started_at = self._review_at = self._deals_from = 0.0
        self._version = time.time_ns() // 1000  # a revived process must carry on above the last one
        self._changed = asyncio.Event()
        self._replicas: dict[Caller, tuple[str, float]] = {}
        self._complete: asyncio.Queue[tuple[str, Upload]] = asyncio.Queue()
        self._being_judged: tuple[str, Upload] | None = None
        self._refused: Counter[str] = Counter()
        self._next_review: asyncio.TimerHandle | None = None
        self._dealer = Dealer()
        self._taken = AcceptedWork((), {}, {})

    def handlers(self) -> dict[str, Handler]:
        return {ROUND: self._answer_poll, DEAL: self._answer_deal, UPLOAD: self._answer_upload}

    async def post(self, facts: RoundFacts, taken: AcceptedWork) -> None:
        """Take new facts. Peers see a new step only once the standbys hold it, so that a takeover loses none."""
        old = self._facts
        self._dealer.returned = taken.returned
        self._dealer.step = facts.head.step
        self._dealer.lost = facts.lost
        if facts.inherits and facts.mode in TAKES_UPDATES and (old is None or old.mode == "standing_by"):
            self._deals_from = time.monotonic() + _TIME_TO_CLAIM
        if old is None:
            self._planner = RoundPlanner(facts.target, time.monotonic())
            self._planner.call = self._version
            self._spool = UploadSpool(facts.spool)
            self._started_at = time.monotonic()
        elif facts.head.digest != old.head.digest and facts.mode != "standing_by":
            await self._replicate(old.head, facts.head)
        if old is None or (facts.head.digest, facts.attempt) != (old.head.digest, old.attempt):
            self._planner.open_step(time.monotonic(), taken.in_open_step)
        self._facts = facts
        self._taken = taken
        self._planner.target = facts.target
        self._posted_at = time.monotonic()
        if facts != old:
            self._review()
            self._announce()

    async def next_update(self, timeout: float) -> Inbox:
        """Wait up to `timeout` for a complete upload. The same one is returned again until it is `judged`."""
        if self._being_judged is None and not self._complete.empty():
            self._being_judged = self._complete.get_nowait()
        elif self._being_judged is None:
            with contextlib.suppress(TimeoutError):
                self._being_judged = await asyncio.wait_for(self._complete.get(), timeout)
        refused = self._refused
        self._refused = Counter()
        too_soon_to_tell = time.monotonic() - self._started_at < PRESENCE
        if self._facts is None:
            return Inbox(None, True, True, False, refused)
        planner = self._planner
        peers = too_soon_to_tell or planner.anyone_works, planner.work_is_due, planner.anyone_has_finished
        if self._being_judged is None:
            return Inbox(None, *peers, refused)
        caller, upload = self._being_judged
        return Inbox(upload.path, *peers, refused, planner.others_work(caller), self._dealer.assigned_to_others(caller))

    async def open_round(self) -> OpenRound | None:
        facts = self._facts
        if facts is None or facts.mode != "leading":
            return None
        return self._planner.open_round().model_copy(update={"lacks_data": bool(facts.lost and facts.lost.are_all)})

    async def judged(self, verdict: str, samples: int, returned: Spans) -> None:
        self._dealer.returned = returned  # first, or the positions would be free once their peer lets go of them
        if self._being_judged is not None:
            caller, upload = self._being_judged
            self._being_judged = None
            upload.finish(verdict, samples)
            self._planner.delivered(caller, samples, time.monotonic())
            self._review()

    async def _answer_poll(self, raw: bytes, caller: Caller) -> bytes:
        poll = RoundPoll.model_validate_json(raw)
        self._auth.admit_member(poll, caller)
        facts = self._facts
        now = time.monotonic()
        if facts is None or now - self._posted_at > _LEASE:
            return b""
        is_coordinator = self._is_coordinator(caller)
        name = caller.to_base58()
        signer = poll.signer or name
        if is_coordinator and poll.holds is not None:
            self._replicas[caller] = poll.holds, now
        elif signer in facts.left_out:
            self._planner.forget(name)
        elif not {name, signer} & facts.banned:
            self._planner.hear(name, poll.working, poll.pending, now, is_new=signer not in facts.proven)
            self._planner.hear_of_end(name, has_work=poll.has_work, finished=poll.finished)
            self._review_soon()
        if poll.seen == (facts.session, self._version):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), LONG_POLL)
        return encode(self._state(self._unreplicated if is_coordinator else None, name, signer))

    async def _answer_deal(self, raw: bytes, caller: Caller) -> bytes:
        request = DealRequest.model_validate_json(raw)
        self._auth.admit_member(request, caller)
        facts = self._facts
        name = caller.to_base58()
        if facts is None or name in facts.banned:
            return b""
        now = time.monotonic()
        wanted = request.wanted if now >= self._deals_from else 0
        return encode(Deal(assigned=self._dealer.deal(name, request.holding, wanted, facts.target, now)))

    async def _answer_upload(self, raw: bytes, caller: Caller) -> bytes:
        header, _, content = raw.partition(b"\n")
        part = UploadPart.model_validate_json(header)
        self._auth.admit_member(part, caller)
        facts = self._facts
        name = caller.to_base58()
        if facts is None or part.session not in (None, facts.session):  # its peer will notice, and sign it anew
            return b""
        if name in facts.banned or part.size > facts.max_update_size:
            reason = "banned" if name in facts.banned else "oversized"
            self._refused[reason] += 1
            return encode(UploadState(received=0, verdict=reason))
        if (upload := self._spool.find(name, part, time.monotonic())) is None:
            self._refused["no_room"] += 1
            return b""  # the peer waits and tries again, so its work is not lost
        if upload.append(part, content):
            self._complete.put_nowait((name, upload))
        if upload.awaits_verdict:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(upload.judged.wait(), LONG_POLL)
        return encode(UploadState(received=upload.received, verdict=upload.verdict, counted=upload.counted))

    async def _replicate(self, old: Head, new: Head) -> None:
        """Wait, within a limit, until the standbys hold the `new` head. One that lacks even `old` is not waited for."""

        def awaited() -> bool:
            now = time.monotonic()
            return any(holds == old.digest and now - at < 1.5 * LONG_POLL for holds, at in self._replicas.values())

        self._unreplicated = new
        self._announce()
        give_up = time.monotonic() + REPLICATION_TIMEOUT
        while awaited() and time.monotonic() < give_up:
            await asyncio.sleep(0.005)
        self._unreplicated = None

    def _state(self, newer_head: Head | None, caller: str, signer: str) -> RoundState:
        facts = self._facts
        planner = self._planner
        assert facts is not None
        return RoundState(
            session=facts.session,
            version=self._version,
            head=newer_head or facts.head,
            mode=facts.mode,
            full=planner.full,
            call=planner.call,
            missing=planner.missing,
            interval=planner.report_interval(time.monotonic()),
            mirrors=facts.mirrors,
            room=None if signer in facts.proven else planner.room(caller),
            left_out=facts.left_out.get(signer),
            anyone_works=planner.anyone_works,
            taken=self._taken.in_closed_steps.get(signer, 0) + self._taken.in_open_step.get(signer, 0),
        )

    def _review_soon(self) -> None:
        if time.monotonic() >= self._review_at:
            self._review()
        else:
            self._review_in(self._review_at - time.monotonic())

    def _review(self) -> None:
        planner = self._planner
        began = time.monotonic()
        before = planner.full, planner.call
        planner.review(began)
        self._review_at = began + (time.monotonic() - began) / _REVIEW_SHARE
        if (planner.full, planner.call) != before:
            self._announce()
        self._review_in(_TICK)

    def _review_in(self, seconds: float) -> None:
        if self._next_review is not None:
            self._next_review.cancel()
        self._next_review = asyncio.get_running_loop().call_later(seconds, self._review)

    def _announce(self) -> None:
        self._version += 1
        self._changed.set()
        self._changed = asyncio.Event()
