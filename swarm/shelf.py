"""The records that a node keeps for others: verified, bounded, and the later expiry wins."""

from collections import Counter
from collections.abc import Callable, Iterator

from swarmpulse.swarm.records import Record, Rejected, unseal

KEY_CAPACITY = 3 * 2**20  # with its framing, a key's records must fit in one reply of 4 MiB
TOTAL_CAPACITY = 256 * 2**20
_FRAMING = 64


def weight(raw: bytes) -> int:
    return len(raw) + _FRAMING


class Shelf:
    def __init__(self, on_change: Callable[[bytes], None] = lambda key: None, capacity: int = TOTAL_CAPACITY) -> None:
        self.rejected: Counter[str] = Counter()
        self.reserved: set[bytes] = set()
        """The keys of the run that this node follows. Strangers who fill the shelf cannot crowd them out."""
        self._on_change, self._capacity = on_change, capacity
        self._records: dict[bytes, dict[bytes, Record]] = {}
        self._weights: Counter[bytes] = Counter()
        self._total_weight = 0

    def offer(self, key: bytes, raw: bytes, now: float) -> bool:
        """Whether the shelf now holds this record. Its subkey and expiry are the signed ones, whatever came with it."""
        try:
            record = unseal(raw, key, now)
        except Rejected as rejection:
            self.rejected[rejection.reason] += 1
            return False
        old = self._records.get(key, {}).get(record.subkey)
        if old is not None and old.expires_at >= record.expires_at:
            return old.raw == raw
        growth = weight(raw) - (weight(old.raw) if old else 0)
        if growth > 0 and not self._has_room(key, growth, newcomer=old is None):
            self.rejected["full"] += 1
            return False
        self._records.setdefault(key, {})[record.subkey] = record
        self._grow(key, growth)
        self._on_change(key)
        return True

    def under(self, key: bytes, now: float) -> list[Record]:
        return [record for record in self._records.get(key, {}).values() if record.expires_at > now]

    def __iter__(self) -> Iterator[Record]:
        return (record for records in self._records.values() for record in records.values())

    def sweep(self, now: float) -> None:
        for record in [record for record in self if record.expires_at <= now]:
            del self._records[record.key][record.subkey]
            self._grow(record.key, -weight(record.raw))
            if not self._records[record.key]:
                del self._records[record.key], self._weights[record.key]

    def _has_room(self, key: bytes, growth: int, *, newcomer: bool) -> bool:
        # Those already on a full key may still grow a little, as counters gain digits.
        key_capacity = KEY_CAPACITY if newcomer else KEY_CAPACITY + KEY_CAPACITY // 6
        fits_shelf = key in self.reserved or self._total_weight + growth <= self._capacity
        return fits_shelf and self._weights[key] + growth <= key_capacity

    def _grow(self, key: bytes, growth: int) -> None:
        self._weights[key] += growth
        self._total_weight += growth
