"""Who trains on which sequences.

Positions count on from pass to pass. Each is in one peer's hand, or has been returned in an update, or is free. The
lowest free ones are dealt first, so what was never returned comes before anything new.
"""

import hashlib
from functools import lru_cache

from swarmpulse.schemas.base import MAX_COUNT
from swarmpulse.schemas.chain import Corpus, Spans
from swarmpulse.swarm.core import spans

LEASE = 60.0
_LARGEST_HAND = 8  # steps' worth: one to train on, and the rest on its way
_NEW_SPANS = 4


class Dealer:
    """A restart may forget the hands, since each request names the caller's. Only `returned` must last."""

    def __init__(self) -> None:
        self.returned: Spans = ()
        self._hands: dict[str, tuple[Spans, float]] = {}  # and when they were renewed, oldest first
        self._dealt: Spans = ()

    def deal(self, peer: str, holding: Spans, wanted: int, target_batch_size: int, now: float) -> Spans:
        """The peer's whole hand: what it holds and nobody else has got, and up to `wanted` more."""
        self._take_back(peer)
        while self._hands and now - self._hands[oldest := next(iter(self._hands))][1] > LEASE:
            self._take_back(oldest)
        most = _LARGEST_HAND * target_batch_size
        free = spans.without(((0, MAX_COUNT),), spans.union(self.returned, self._dealt))
        kept = spans.first(spans.common(spans.union(holding), free), most)
        room = min(wanted, most - spans.count(kept))
        hand = spans.union(kept, spans.first(spans.without(free, kept)[:_NEW_SPANS], room))
        if hand:
            self._hands[peer] = hand, now
            self._dealt = spans.union(self._dealt, hand)
        return hand

    def others_hands(self, peer: str) -> Spans:
        return spans.without(self._dealt, self._hands.get(peer, ((), 0.0))[0])

    def _take_back(self, peer: str) -> None:
        hand, _ = self._hands.pop(peer, ((), 0.0))
        self._dealt = spans.without(self._dealt, hand)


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
