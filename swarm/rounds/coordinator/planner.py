"""Decides when a sparse run's coordinator calls for updates.

- Peers report how many samples they have pending. Once those and the ones received make a step, the coordinator calls,
  and each peer sends what it has.
- The step closes as soon as enough have been received. What comes later goes into the next one.
- A peer that does not deliver in time no longer counts, so the others' further work is called for in its place.
- A peer whose last delivery was late is still called, but the step is planned without it.
- A newcomer fills half a step at most, unless nobody else works. It sends that much at a time, so none is wasted.
"""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice
from statistics import median_low

from swarmpulse.schemas.status import OpenRound
from swarmpulse.swarm.rounds.checks.trust import newcomer_share

PRESENCE = 15.0  # seconds of silence after which a peer is forgotten. It polls far more often
_LEAST_PATIENCE = 1.0
_PATIENCE_IN_DELIVERIES = 2
_PATIENCE_IN_STEPS = 0.25
_REPORTS_PER_STEP = 30
_REPORTS_PER_SECOND = 200
_LONGEST_INTERVAL = 5.0
_NAMED = 3


@dataclass(slots=True)
class _Contributor:
    heard_at: float
    working: bool = False
    pending: int = 0
    called_at: float | None = None
    delivery_time: float | None = None
    is_new: bool = False
    has_work: bool = False
    finished: bool = False
    advanced_at: float = -math.inf
    called_alone: bool = False


class RoundPlanner:
    """Follows what each peer has promised. Call `review` after anything has changed, and as time passes."""

    def __init__(self, target: int, now: float) -> None:
        self.call = 0
        self.full = False
        self.missing = target
        self.target = target
        self._received: Counter[str] = Counter()
        self._peers: dict[str, _Contributor] = {}
        self._opened_at = now
        self._fill_time = 0.0  # from the opening of a step to its first call
        self._called_in_this_step = False
        self._busy: list[str] = []  # up to two peers with recent progress: enough to tell if one works alone

    def hear(self, peer_id: str, working: bool, pending: int | None, now: float, *, is_new: bool = False) -> None:
        peer = self._peers.setdefault(peer_id, _Contributor(now))
        peer.heard_at = now
        peer.working = working
        peer.is_new = is_new
        if pending is not None:
            if min(pending, self.target) > peer.pending:
                peer.advanced_at = now
            peer.pending = min(pending, self.target)
            if peer.called_at is not None and (not pending or now - peer.called_at > _LEAST_PATIENCE):
                peer.called_at = None  # it is not sending, so it has missed the call

    def hear_of_end(self, peer_id: str, *, has_work: bool, finished: bool) -> None:
        """Record, after `hear`, whether the peer has samples without a verdict, and whether its data has run out."""
        self._peers[peer_id].has_work = has_work
        self._peers[peer_id].finished = finished

    def delivered(self, peer_id: str, accepted: int, now: float) -> None:
        """Record that a peer's update has been judged. `accepted` is the samples that count: 0 if it was refused."""
        self._received[peer_id] += accepted
        if (peer := self._peers.get(peer_id)) is not None:
            if peer.called_at is not None:
                peer.delivery_time = now - peer.called_at
            peer.has_work = False
            peer.pending = 0
            peer.called_at = None

    def forget(self, peer_id: str) -> None:
        self._peers.pop(peer_id, None)

    def room(self, peer_id: str) -> int | None:
        """The most samples that a newcomer should have pending, or None for any other peer."""
        peer = self._peers.get(peer_id)
        if peer is None or not peer.is_new:
            return None
        return max(0, newcomer_share(self.target) - self._received[peer_id] * self._has_company(peer_id))

    def others_work(self, peer_id: str) -> bool:
        """Whether other peers were working both when this peer's update was called for and now."""
        peer = self._peers.get(peer_id)
        return self._has_company(peer_id) and not (peer and peer.called_alone)

    def open_step(self, now: float, received: Mapping[str, int] | None = None) -> None:
        """Begin planning the next step. One that is resumed after a restart has `received` samples already."""
        self._received = Counter(received)
        self._opened_at = now
        self._called_in_this_step = False

    def review(self, now: float) -> None:
        self._peers = {name: peer for name, peer in self._peers.items() if now - peer.heard_at <= PRESENCE}
        busy = (name for name, peer in self._peers.items() if peer.working and now - peer.advanced_at <= PRESENCE)
        self._busy = list(islice(busy, 2))
        patience = self._patience()
        on_its_way = self._received.total()
        promised = 0
        newcomer_waits = False
        for name, peer in self._peers.items():
            room = self.room(name)
            is_capped = room is not None and self._has_company(name)
            pending = min(peer.pending, room or 0) if is_capped else peer.pending
            reliable = (peer.delivery_time or 0) <= patience or pending >= (self.target if room is None else room)
            if reliable and peer.called_at is None:
                promised += pending
            elif reliable and peer.called_at is not None and now - peer.called_at <= patience:
                on_its_way += pending
            newcomer_waits |= room is not None and pending >= room > 0 and peer.called_at is None
        self.missing = max(0, self.target - on_its_way - promised)
        self.full = self.missing == 0
        if (self.full or newcomer_waits) and on_its_way < self.target:
            self._call(now)

    def open_round(self) -> OpenRound:
        awaited = [name for name, peer in self._peers.items() if peer.called_at is not None]
        return OpenRound(missing=self.missing, awaited=awaited[:_NAMED], awaited_count=len(awaited))

    @property
    def anyone_works(self) -> bool:
        return any(peer.working for peer in self._peers.values())

    @property
    def work_is_due(self) -> bool:
        return any(peer.working or peer.has_work for peer in self._peers.values())

    @property
    def anyone_has_finished(self) -> bool:
        return any(peer.finished for peer in self._peers.values())

    def report_interval(self, now: float) -> float:
        """Seconds between reports: often enough to end a step near its target, seldom enough to answer every peer."""
        step_time = max(self._fill_time, now - self._opened_at)
        return max(min(step_time / _REPORTS_PER_STEP, _LONGEST_INTERVAL), len(self._peers) / _REPORTS_PER_SECOND)

    def _call(self, now: float) -> None:
        self.call += 1
        if not self._called_in_this_step:  # a step that stood idle overnight says nothing about the pace
            self._fill_time = min(now - self._opened_at, 2 * self._fill_time + PRESENCE)
            self._called_in_this_step = True
        for name, peer in self._peers.items():
            if peer.pending and peer.called_at is None and self.room(name) != 0:
                peer.called_at = now
                peer.called_alone = not self._has_company(name)

    def _has_company(self, peer_id: str) -> bool:
        return any(name != peer_id for name in self._busy)

    def _patience(self) -> float:
        times = [peer.delivery_time for peer in self._peers.values() if peer.delivery_time is not None]
        usual = _PATIENCE_IN_DELIVERIES * median_low(times) if times else -math.inf
        return max(_LEAST_PATIENCE, usual, _PATIENCE_IN_STEPS * self._fill_time)
