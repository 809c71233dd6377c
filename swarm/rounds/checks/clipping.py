"""Limits on the norm of an update, so that no single one can blow the model up."""

import math
from collections.abc import Container, Sequence
from statistics import median_low
from typing import NamedTuple

from swarmpulse.schemas.checks import Fault
from swarmpulse.swarm.rounds.staleness import MAX_AGE, ORDINARY_AGE

NORM_RATIO = 1.5
OUTSIZED_RATIO = 100
MAX_BATCHES = 2  # an update weighs as this many target batches at most, whatever count it claims
_REMEMBERED_PEERS = 64
_REMEMBERED_UPDATES = 8
_MEMORY = 300.0


class _Size(NamedTuple):
    norm: float
    samples: int


class _Voter(NamedTuple):
    step: int
    latest: _Size
    granted: _Size | None
    """The size of the peer's last update that was not clipped, or was clipped with a majority's vote."""


class NormClipper:
    """Clips each update to `NORM_RATIO` times the median norm of the peers' latest updates.

    Each peer has one vote in the median, however often it sends, and the vote lapses after `MAX_AGE` steps.
    Two peers have no majority, so neither can clip the other below the size that it was last `granted`.
    """

    def __init__(self) -> None:
        self._voters: dict[str, _Voter] = {}

    def factor(self, peer: str, norm: float, samples: int, step: int) -> float:
        """What to multiply the update by: 1, or less if it is too large."""
        if norm == 0:
            return 1.0
        votes = self._votes(samples, step)
        limit = NORM_RATIO * median_low(votes.values()) if votes else math.inf
        granted = own.granted if (own := self._voters.pop(peer, None)) else None
        is_one_of_two = len(votes.keys() - {peer}) == 1
        if is_one_of_two and granted:
            ratio = samples / granted.samples
            limit = max(limit, granted.norm * min(ratio, math.sqrt(ratio)))
        if norm <= limit or not is_one_of_two:
            granted = _Size(min(norm, limit), samples)
        self._voters[peer] = _Voter(step, _Size(norm, samples), granted)
        if len(self._voters) > _REMEMBERED_PEERS:
            del self._voters[next(iter(self._voters))]
        return min(1.0, limit / norm)

    def forget(self, peers: Container[str]) -> None:
        self._voters = {peer: voter for peer, voter in self._voters.items() if peer not in peers}

    def _votes(self, samples: int, step: int) -> dict[str, float]:
        """Each recent voter's latest norm, rescaled to `samples`."""
        voters = self._voters.items()
        return {peer: _rescaled(*voter.latest, samples) for peer, voter in voters if step - voter.step <= MAX_AGE}


class _Heard(NamedTuple):
    at: float
    step: int
    sizes: list[_Size]


class RecentNorms:
    """The norms of each peer's last eight updates."""

    def __init__(self) -> None:
        self._peers: dict[str, _Heard] = {}  # oldest first

    def note(self, peer: str, norm: float, samples: int, now: float, step: int) -> None:
        earlier = self._peers.pop(peer, _Heard(now, step, [])).sizes
        self._peers[peer] = _Heard(now, step, [*earlier, _Size(norm, samples)][-_REMEMBERED_UPDATES:])
        if len(self._peers) > _REMEMBERED_PEERS:
            del self._peers[next(iter(self._peers))]

    def peak(self, peer: str, samples: int) -> float:
        """The largest of this peer's norms, rescaled to `samples`, however long ago it sent them."""
        sizes = self._peers[peer].sizes if peer in self._peers else []
        return max((_rescaled(*each, samples) for each in sizes), default=0.0)

    def peaks(self, samples: int, now: float, step: int) -> dict[str, float]:
        """The `peak` of each peer that has sent in the last five minutes or, if steps are slow, the last few steps."""
        return {
            peer: self.peak(peer, samples)
            for peer, heard in self._peers.items()
            if now - heard.at <= _MEMORY or step - heard.step <= ORDINARY_AGE
        }

    def outlier_fault(self, peer: str, gradient_norms: Sequence[float]) -> Fault | None:
        """The fault, if all the peer's norms are far too large or too small for sums of gradients with these norms."""
        sizes = self._peers[peer].sizes
        if all(norm > OUTSIZED_RATIO * samples * max(gradient_norms) for norm, samples in sizes):
            return "outsized"
        if all(OUTSIZED_RATIO * norm < math.sqrt(samples) * median_low(gradient_norms) for norm, samples in sizes):
            return "undersized"
        return None


def _rescaled(norm: float, samples: int, other_samples: int) -> float:
    """A generous estimate of a norm for `other_samples`: aligned gradients add linearly, noise by the square root."""
    ratio = other_samples / samples
    return norm * max(ratio, math.sqrt(ratio))
