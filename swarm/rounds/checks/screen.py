"""What can be told about an update without its data."""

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
    """It does not look at direction: honest peers with other data may pull against each other."""

    def __init__(self, trust: Trust) -> None:
        self.misfits: dict[str, Fault] = {}
        """The peers whose sizes recomputing has shown to be wrong. They have no say in what is usual."""
        self.doubt: tuple[str, str] | None = None
        """The only two peers, the smaller first, if one's sizes must be wrong and nothing has shown whose."""
        self._trust = trust
        self._heard = RecentNorms()  # refused ones too: if every peer's gradients explode, that is no peer's fault
        self._passed = RecentNorms()
        self._patterns: deque[bytes] = deque(maxlen=_REMEMBERED_PATTERNS)

    def fault_of(
        self, peer: str, parts: list[Part], samples: int, now: float, banned: Container[str] = (), step: int = 0
    ) -> Fault | None:
        norm = norm_of(parts)
        left_out = self._trust.left_out
        self._heard.note(peer, norm, samples, now, step)
        heard = {each: peak for each, peak in self._heard.peaks(samples, now, step).items() if each not in banned}
        self.misfits = self._find_misfits(heard)
        self.doubt = self._find_doubt(heard)
        peaks = [heard[each] for each in heard.keys() - {peer, *left_out, *self.misfits}]
        if peaks and (usual := median_high(peaks)):
            if norm == 0:
                return "zeros"
            if norm > OUTSIZED_RATIO * usual and (len(peaks) > 1 or self._is_the_odd_one(peer, norm, samples)):
                return "outsized"
        if peer in self.misfits:
            return self.misfits[peer]
        self._passed.note(peer, norm, samples, now, step)
        may_repeat = peer in left_out and self._trust.recomputes  # its sequences stay open, and the weights may stand
        return "copied" if self._has_been_seen(parts) and not may_repeat else None

    def _find_misfits(self, peaks: Mapping[str, float]) -> dict[str, Fault]:
        """A few sequences may mislead, so it also takes peers whose sizes do fit them, and are far from these."""
        norms = self._trust.gradient_norms
        suspects = {peer: fault for peer in peaks if norms and (fault := self._heard.misfit(peer, norms))}
        sound = [peaks[peer] for peer in peaks.keys() - {*suspects, *self._trust.left_out}]
        return {
            peer: fault for peer, fault in suspects.items() if sound and _are_apart(peaks[peer], median_high(sound))
        }

    def _find_doubt(self, peaks: Mapping[str, float]) -> tuple[str, str] | None:
        """Being left out for its size does not settle it, where nothing is recomputed."""
        settled = {
            peer for peer, fault in self._trust.left_out.items() if fault != "outsized" or self._trust.recomputes
        }
        peers = sorted(
            (peer for peer in peaks.keys() - {*settled, *self.misfits} if peaks[peer]), key=peaks.__getitem__
        )
        return (peers[0], peers[1]) if len(peers) == 2 and _are_apart(peaks[peers[0]], peaks[peers[1]]) else None

    def _is_the_odd_one(self, peer: str, norm: float, samples: int) -> bool:
        """Of two peers. The other's updates may as well be too small, which only recomputing can tell."""
        return not self._trust.recomputes and norm > OUTSIZED_RATIO * self._passed.peak(peer, samples)

    def _has_been_seen(self, parts: list[Part]) -> bool:
        """By positions and signs, so at any scale."""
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
