"""Screening: the checks of an update that need no training data."""

import hashlib
from collections import deque
from collections.abc import Container, Mapping
from statistics import median_high

from swarmpulse.schemas.checks import Fault
from swarmpulse.swarm.rounds.checks.clipping import OUTSIZED_RATIO, RecentNorms
from swarmpulse.swarm.rounds.checks.trust import Trust
from swarmpulse.swarm.rounds.codecs.codec import Part, norm_of

_REMEMBERED_PATTERNS = 4096
_TELLING_ENTRIES = 1024  # honest updates of a smaller model may well coincide


class Screen:
    """Finds zero, wrongly sized and copied updates. Direction is ignored: honest peers' gradients may conflict."""

    def __init__(self, trust: Trust) -> None:
        self.outliers: dict[str, Fault] = {}
        """The peers whose norms do not fit the recomputed gradients. They do not count towards the usual norm."""
        self.doubt: tuple[str, str] | None = None
        """The only two peers, smaller norm first, if their norms are too far apart and neither is known to be wrong."""
        self._trust = trust
        self._heard = RecentNorms()  # includes refused updates: if all peers' gradients explode, none is at fault
        self._passed = RecentNorms()
        self._patterns: deque[bytes] = deque(maxlen=_REMEMBERED_PATTERNS)

    def fault_of(
        self, peer: str, parts: list[Part], samples: int, now: float, banned: Container[str] = (), step: int = 0
    ) -> Fault | None:
        norm = norm_of(parts)
        left_out = self._trust.left_out
        self._heard.note(peer, norm, samples, now, step)
        heard = {each: peak for each, peak in self._heard.peaks(samples, now, step).items() if each not in banned}
        self.outliers = self._find_outliers(heard)
        self.doubt = self._find_doubt(heard)
        peaks = [heard[each] for each in heard.keys() - {peer, *left_out, *self.outliers}]
        if peaks and (usual := median_high(peaks)):
            if norm == 0:
                return "zeros"
            if norm > OUTSIZED_RATIO * usual and (len(peaks) > 1 or self._is_the_odd_one(peer, norm, samples)):
                return "outsized"
        if peer in self.outliers:
            return self.outliers[peer]
        self._passed.note(peer, norm, samples, now, step)
        may_repeat = peer in left_out and self._trust.recomputes  # it may redo its sequences on the same weights
        return "copied" if self._has_been_seen(parts) and not may_repeat else None

    def _find_outliers(self, peaks: Mapping[str, float]) -> dict[str, Fault]:
        """Peers whose norms are far from the recomputed ones and, as a few sequences may mislead, from sound peers'."""
        norms = self._trust.gradient_norms
        suspects = {peer: fault for peer in peaks if norms and (fault := self._heard.outlier_fault(peer, norms))}
        sound = [peaks[peer] for peer in peaks.keys() - {*suspects, *self._trust.left_out}]
        return {
            peer: fault for peer, fault in suspects.items() if sound and _are_apart(peaks[peer], median_high(sound))
        }

    def _find_doubt(self, peaks: Mapping[str, float]) -> tuple[str, str] | None:
        """The value of `doubt`. Unless gradients are recomputed, a peer left out as `outsized` may still be right."""
        settled = {
            peer for peer, fault in self._trust.left_out.items() if fault != "outsized" or self._trust.recomputes
        }
        peers = sorted(
            (peer for peer in peaks.keys() - {*settled, *self.outliers} if peaks[peer]), key=peaks.__getitem__
        )
        return (peers[0], peers[1]) if len(peers) == 2 and _are_apart(peaks[peers[0]], peaks[peers[1]]) else None

    def _is_the_odd_one(self, peer: str, norm: float, samples: int) -> bool:
        """Whether to blame this peer of just two: its norm has jumped, and no recomputing can tell which is wrong."""
        return not self._trust.recomputes and norm > OUTSIZED_RATIO * self._passed.peak(peer, samples)

    def _has_been_seen(self, parts: list[Part]) -> bool:
        """Whether a recent update had the same positions and signs, at any scale. Also remembers this update's."""
        if sum(each.size for each in parts) < _TELLING_ENTRIES:
            return False
        pattern = hashlib.sha256()
        for part in parts:
            pattern.update(part.pattern(_TELLING_ENTRIES))
        is_known = pattern.digest() in self._patterns
        self._patterns.append(pattern.digest())
        return is_known


def _are_apart(one: float, other: float) -> bool:
    return max(one, other) > OUTSIZED_RATIO * min(one, other)
