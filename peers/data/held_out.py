"""Setting documents aside for evaluation, in one pass and bounded memory."""

import hashlib
import heapq
from collections import Counter
from collections.abc import Iterable, Iterator

from swarmpulse.peers.data.encoding import Piece

HELD_OUT_SHARE = 10  # one in so many, at most


class HeldOutPieces:
    """Those with the lowest hashes, so the choice depends on no order, and no copy of one is trained on."""

    def __init__(self, most: int, length: int) -> None:
        self.pieces: list[Piece] = []
        """Once `others` has ended."""
        self._most = most
        self._length = length

    def others(self, pieces: Iterable[Piece]) -> Iterator[Piece]:
        kept: dict[int, Piece] = {}
        copies: Counter[int] = Counter()
        highest_first: list[int] = []
        total = 0
        for piece in pieces:
            key = -int.from_bytes(hashlib.blake2b(piece.text.encode(), digest_size=8).digest())
            copies[key] += 1
            if key not in kept:
                total += 1
                kept[key] = piece
                heapq.heappush(highest_first, key)
            if len(kept) > self._most:
                key = heapq.heappop(highest_first)
                yield from [kept.pop(key)] * copies.pop(key)
        room = self._most
        for rank, key in enumerate(sorted(kept, reverse=True)):
            if room > 0 and total > 1 and rank < max(1, total // HELD_OUT_SHARE):
                self.pieces.append(kept[key])
                room -= 1 if kept[key].answers else max(1, len(kept[key].text) // (4 * self._length))
            else:
                yield from [kept[key]] * copies[key]
