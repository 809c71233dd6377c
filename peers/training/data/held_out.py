"""Setting documents aside for evaluation, in one pass and bounded memory."""

import hashlib
import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from swarmpulse.peers.training.data.encoding import Piece

_HELD_OUT_SHARE = 10  # at most one group in this many is held out


class HeldOutPieces:
    """Holds out the groups with the lowest hashes, so order does not matter and no copy of one is trained on."""

    def __init__(self, most: int, length: int) -> None:
        self.pieces: list[Piece] = []
        """The pieces to evaluate on, enough for `most` sequences. Complete once all training pieces have been read."""
        self.documents = 0
        """The number of whole documents that are held out."""
        self._most = most
        self._length = length
        self._groups: dict[int, Counter[Piece]] = {}
        self._highest_first: list[int] = []
        self._groups_seen = 0

    def chosen_from(self, pieces: Iterable[Piece]) -> Iterator[Piece]:
        """Holds out some of `pieces`, and yields the rest to train on."""
        for piece in pieces:
            yield from self._offer(piece, _key(piece)).elements() if self._most else [piece]
        total = self._groups_seen
        for group in self._keep(max(1, total // _HELD_OUT_SHARE) if total > 1 else 0):
            yield from group.elements()
        self.documents = sum(
            copies
            for group in self._groups.values()
            for piece, copies in group.items()
            if piece.is_first and piece.is_last
        )

    def given(
        self, validation: Iterable[Piece], pieces: Iterable[Piece], on_copy: Callable[[Piece], None]
    ) -> Iterator[Piece]:
        """Holds out the organiser's `validation` data, and yields the `pieces` that are not copies of it."""
        keys = set()
        for piece in validation:
            keys.add(key := _key(piece))
            self.documents += piece.is_first
            self._offer(piece, key)
        self._keep(len(keys))
        for piece in pieces:
            if _key(piece) in keys:
                on_copy(piece)
            else:
                yield piece

    def _offer(self, piece: Piece, key: int) -> Counter[Piece]:
        """Adds a piece to the candidates. If they overflow, removes and returns the group with the highest hash."""
        if key not in self._groups:
            self._groups_seen += 1
            self._groups[key] = Counter()
            heapq.heappush(self._highest_first, key)
        self._groups[key][piece] += 1
        return self._groups.pop(heapq.heappop(self._highest_first)) if len(self._groups) > self._most else Counter()

    def _keep(self, most_groups: int) -> list[Counter[Piece]]:
        """Fills `pieces` from the candidates with the lowest hashes. Returns the other groups, in order of arrival."""
        room = self._most
        spare, self._groups = self._groups, {}
        for key in sorted(spare, reverse=True)[:most_groups]:
            if room > 0:
                group = self._groups[key] = spare.pop(key)
                for piece in sorted({each.text: each for each in group}.values()):
                    self.pieces.append(piece)
                    room -= 1 if piece.answers else max(1, len(piece.text) // (4 * self._length))
        return list(spare.values())


def _key(piece: Piece) -> int:
    if piece.group is not None:
        return -(piece.group % 2**64)
    return -int.from_bytes(hashlib.blake2b(piece.text.encode(), digest_size=8).digest())
