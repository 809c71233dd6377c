"""What can be told about an update without its data."""

import hashlib
from collections import deque
from collections.abc import Container
from statistics import median_high

from swarmpulse.schemas.checks import Fault
from swarmpulse.swarm.core.clipping import OUTSIZED_RATIO, RecentNorms
from swarmpulse.swarm.core.trust import Trust
from swarmpulse.swarm.sync.sparse.codec import Entries, norm_of

_REMEMBERED_PATTERNS = 4096
_TELLING_ENTRIES = 1024  # honest updates of a smaller model may well coincide


class Screen:
    """It does not look at direction: honest peers with other data may pull against each other."""

    def __init__(self, trust: Trust) -> None:
        self._trust = trust
        self._heard = RecentNorms()  # refused ones too: if every peer's gradients explode, that is no peer's fault
        self._passed = RecentNorms()
        self._patterns: deque[bytes] = deque(maxlen=_REMEMBERED_PATTERNS)

    def fault_of(
        self, peer: str, blocks: list[Entries], samples: int, now: float, banned: Container[str] = ()
    ) -> Fault | None:
        norm = norm_of(blocks)
        left_out = self._trust.left_out
        heard = self._heard.peaks(samples, now)
        peaks = [heard[each] for each in heard if each != peer and each not in left_out and each not in banned]
        self._heard.note(peer, norm, samples, now)
        if peaks and (usual := median_high(peaks)):
            if norm == 0:
                return "zeros"
            if norm > OUTSIZED_RATIO * usual and (len(peaks) > 1 or self._is_the_odd_one(peer, norm, samples)):
                return "outsized"
        self._passed.note(peer, norm, samples, now)
        may_repeat = peer in left_out and self._trust.recomputes  # its sequences stay open, and the weights may stand
        return "copied" if self._has_been_seen(blocks) and not may_repeat else None

    def _is_the_odd_one(self, peer: str, norm: float, samples: int) -> bool:
        """Of two peers. The other's updates may as well be too small, which only recomputing can tell."""
        return not self._trust.recomputes and norm > OUTSIZED_RATIO * self._passed.peak(peer, samples)

    def _has_been_seen(self, blocks: list[Entries]) -> bool:
        """By positions and signs, so at any scale."""
        if sum(len(each.values) for each in blocks) < _TELLING_ENTRIES:
            return False
        pattern = hashlib.sha256()
        for block in blocks:
            stride = max(1, len(block.values) // _TELLING_ENTRIES)
            pattern.update((block.positions[::stride] * block.values[::stride].sign().long()).numpy().tobytes())
        is_known = pattern.digest() in self._patterns
        self._patterns.append(pattern.digest())
        return is_known
