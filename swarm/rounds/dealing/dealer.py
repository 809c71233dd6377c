"""Who trains on which sequences.

Positions count on from pass to pass. Each is in one peer's hand, or has been returned in an update, or is free. The
lowest free ones are dealt first, so what was never returned comes before anything new.
"""

import hashlib
from functools import lru_cache
from typing import NamedTuple

from swarmpulse.schemas.base import MAX_COUNT
from swarmpulse.schemas.chain import Corpus, Spans
from swarmpulse.swarm.rounds.dealing import spans
from swarmpulse.swarm.rounds.staleness import ORDINARY_AGE

LEASE = 60.0
_LARGEST_HAND = 8  # steps' worth: one to train on, and the rest on its way
_NEW_SPANS = 4


class LostShards(NamedTuple):
    """Those that the coordinator cannot serve, by number. Their positions are skipped."""

    corpus: Corpus
    seed: int
    shards: frozenset[int]

    @property
    def are_all(self) -> bool:
        return len(self.shards) * self.corpus.per_shard >= self.corpus.sequences

    def around(self, positions: Spans) -> Spans:
        """Their positions in each pass that these touch."""
        size = self.corpus.sequences
        laps = {lap for start, stop in positions for lap in range(start // size, (stop - 1) // size + 1)}
        return spans.union(self._span(lap, shard) for lap in laps for shard in self.shards)

    def _span(self, lap: int, shard: int) -> tuple[int, int]:
        per_shard = self.corpus.per_shard
        last = (self.corpus.sequences - 1) // per_shard
        lacking = -self.corpus.sequences % per_shard  # rows, in the last shard
        _, ranks = _order(f"{self.seed}/{lap}", last + 1)
        start = lap * self.corpus.sequences + ranks[shard] * per_shard - lacking * (ranks[shard] > ranks[last])
        return start, start + per_shard - lacking * (shard == last)


class _Hand(NamedTuple):
    positions: Spans
    renewed_at: float
    renewed_in: int
    """The step."""


class Dealer:
    """A restart may forget the hands, since each request names the caller's. Only `returned` must last.

    A silent peer keeps its hand for the `LEASE`, and for as long as work that it has done on it would always count.
    """

    def __init__(self) -> None:
        self.returned: Spans = ()
        self.step = 0
        self.lost: LostShards | None = None
        self._hands: dict[str, _Hand] = {}  # oldest first
        self._dealt: Spans = ()

    def deal(self, peer: str, holding: Spans, wanted: int, target_batch_size: int, now: float) -> Spans:
        """The peer's whole hand: what it holds and nobody else has got, and up to `wanted` more."""
        self._take_back(peer)
        while self._hands and self._has_lapsed(self._hands[oldest := next(iter(self._hands))], now):
            self._take_back(oldest)
        most = _LARGEST_HAND * target_batch_size
        free = spans.without(((0, MAX_COUNT),), spans.union(self.returned, self._dealt))
        kept = spans.first(spans.common(spans.union(holding), free), most)
        room = min(wanted, most - spans.count(kept))
        hand = spans.union(kept, self._lowest(spans.without(free, kept), room))
        if hand:
            self._hands[peer] = _Hand(hand, now, self.step)
            self._dealt = spans.union(self._dealt, hand)
        return hand

    def others_hands(self, peer: str) -> Spans:
        return spans.without(self._dealt, self._hands[peer].positions if peer in self._hands else ())

    def _lowest(self, free: Spans, count: int) -> Spans:
        while self.lost is None or not self.lost.are_all:
            chosen = spans.first(free[:_NEW_SPANS], count)
            skipped = self.lost.around(chosen) if self.lost else ()
            if not spans.common(chosen, skipped):
                return chosen
            free = spans.without(free, skipped)
        return ()

    def _has_lapsed(self, hand: _Hand, now: float) -> bool:
        return now - hand.renewed_at > LEASE and not 0 <= self.step - hand.renewed_in <= ORDINARY_AGE

    def _take_back(self, peer: str) -> None:
        if (hand := self._hands.pop(peer, None)) is not None:
            self._dealt = spans.without(self._dealt, hand.positions)


def locate(corpus: Corpus, seed: int, position: int) -> tuple[int, int]:
    """The shard, and the row in it. Each pass has its own order of the shards, and of the rows in each."""
    lap, place = divmod(position, corpus.sequences)
    last, rows_in_last = divmod(corpus.sequences - 1, corpus.per_shard)
    rows_in_last += 1
    shards, ranks = _order(f"{seed}/{lap}", last + 1)
    if place >= ranks[last] * corpus.per_shard + rows_in_last:
        place += corpus.per_shard - rows_in_last
    shard = shards[place // corpus.per_shard]
    rows, _ = _order(f"{seed}/{lap}/{shard}", rows_in_last if shard == last else corpus.per_shard)
    return shard, rows[place % corpus.per_shard]


@lru_cache(maxsize=32)
def _order(name: str, size: int) -> tuple[list[int], dict[int, int]]:
    """A permutation and its inverse. It comes from a hash, so that every version of Python agrees on it."""
    order = sorted(range(size), key=lambda number: hashlib.sha256(f"{name}/{number}".encode()).digest())
    return order, {number: rank for rank, number in enumerate(order)}
