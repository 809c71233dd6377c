"""Assigns ("deals") the training sequences to peers.

A position numbers a sequence across all passes over the data. Each is assigned to one peer, or `returned` (trained on,
and accepted in an update), or free. The lowest free ones are dealt first, so abandoned work comes before anything new.
"""

import hashlib
from functools import lru_cache
from typing import NamedTuple

from swarmpulse.schemas.base import MAX_COUNT
from swarmpulse.schemas.chain import Corpus, Spans
from swarmpulse.swarm.rounds.dealing import spans
from swarmpulse.swarm.rounds.staleness import ORDINARY_AGE

LEASE = 60.0
_LARGEST_ASSIGNMENT = 8  # in steps' worth of samples: one to train on, and the rest prefetched
_NEW_SPANS = 4


class LostShards(NamedTuple):
    """The numbers of the data shards that the coordinator cannot serve. Their positions are skipped."""

    corpus: Corpus
    seed: int
    shards: frozenset[int]

    @property
    def are_all(self) -> bool:
        return len(self.shards) * self.corpus.per_shard >= self.corpus.sequences

    def around(self, positions: Spans) -> Spans:
        """The lost shards' positions, in every pass that `positions` touch."""
        size = self.corpus.sequences
        epochs = {epoch for start, stop in positions for epoch in range(start // size, (stop - 1) // size + 1)}
        return spans.union(self._span(epoch, shard) for epoch in epochs for shard in self.shards)

    def _span(self, epoch: int, shard: int) -> tuple[int, int]:
        per_shard = self.corpus.per_shard
        last = (self.corpus.sequences - 1) // per_shard
        lacking = -self.corpus.sequences % per_shard  # the rows by which the last shard is short
        _, ranks = _order(f"{self.seed}/{epoch}", last + 1)
        start = epoch * self.corpus.sequences + ranks[shard] * per_shard - lacking * (ranks[shard] > ranks[last])
        return start, start + per_shard - lacking * (shard == last)


class _Assignment(NamedTuple):
    positions: Spans
    renewed_at: float
    renewed_in_step: int


class Dealer:
    """Leases positions to peers. Only `returned` must survive a restart, since each request says what its peer holds.

    A silent peer keeps its assignment for `LEASE` seconds, and until the run has moved over `ORDINARY_AGE` steps on.
    """

    def __init__(self) -> None:
        self.returned: Spans = ()
        self.step = 0
        self.lost: LostShards | None = None
        self._assignments: dict[str, _Assignment] = {}  # oldest first
        self._dealt: Spans = ()

    def deal(self, peer: str, holding: Spans, wanted: int, target_batch_size: int, now: float) -> Spans:
        """Renew and return a peer's assignment: the part of `holding` that is still free, and up to `wanted` more."""
        self._take_back(peer)
        while self._assignments and self._has_lapsed(self._assignments[oldest := next(iter(self._assignments))], now):
            self._take_back(oldest)
        most = _LARGEST_ASSIGNMENT * target_batch_size
        free = spans.without(((0, MAX_COUNT),), spans.union(self.returned, self._dealt))
        kept = spans.first(spans.common(spans.union(holding), free), most)
        room = min(wanted, most - spans.count(kept))
        assigned = spans.union(kept, self._lowest(spans.without(free, kept), room))
        if assigned:
            self._assignments[peer] = _Assignment(assigned, now, self.step)
            self._dealt = spans.union(self._dealt, assigned)
        return assigned

    def assigned_to_others(self, peer: str) -> Spans:
        return spans.without(self._dealt, self._assignments[peer].positions if peer in self._assignments else ())

    def _lowest(self, free: Spans, count: int) -> Spans:
        while self.lost is None or not self.lost.are_all:
            chosen = spans.first(free[:_NEW_SPANS], count)
            skipped = self.lost.around(chosen) if self.lost else ()
            if not spans.common(chosen, skipped):
                return chosen
            free = spans.without(free, skipped)
        return ()

    def _has_lapsed(self, assigned: _Assignment, now: float) -> bool:
        return now - assigned.renewed_at > LEASE and not 0 <= self.step - assigned.renewed_in_step <= ORDINARY_AGE

    def _take_back(self, peer: str) -> None:
        if (assigned := self._assignments.pop(peer, None)) is not None:
            self._dealt = spans.without(self._dealt, assigned.positions)


def locate(corpus: Corpus, seed: int, position: int) -> tuple[int, int]:
    """The shard and the row of a position. Each pass shuffles the shards, and the rows in each, in its own way."""
    epoch, place = divmod(position, corpus.sequences)
    last, rows_in_last = divmod(corpus.sequences - 1, corpus.per_shard)
    rows_in_last += 1
    shards, ranks = _order(f"{seed}/{epoch}", last + 1)
    if place >= ranks[last] * corpus.per_shard + rows_in_last:
        place += corpus.per_shard - rows_in_last
    shard = shards[place // corpus.per_shard]
    rows, _ = _order(f"{seed}/{epoch}/{shard}", rows_in_last if shard == last else corpus.per_shard)
    return shard, rows[place % corpus.per_shard]


@lru_cache(maxsize=32)
def _order(name: str, size: int) -> tuple[list[int], dict[int, int]]:
    """A permutation and its inverse. It comes from a hash, so that every version of Python agrees on it."""
    order = sorted(range(size), key=lambda number: hashlib.sha256(f"{name}/{number}".encode()).digest())
    return order, {number: rank for rank, number in enumerate(order)}
