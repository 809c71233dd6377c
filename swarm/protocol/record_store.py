"""The records that a node keeps for others: verified, bounded, and the later expiry wins."""

import hashlib
import secrets
from collections import Counter, deque
from collections.abc import Callable, Iterator

from swarmpulse.schemas.calls import Changes, ChangesRequest, Shard
from swarmpulse.swarm.protocol.records import Kind, Record, Rejected, latest_expiry, verify

KEY_CAPACITY = 8 * 2**20
TOTAL_CAPACITY = 256 * 2**20
REPLY_CAPACITY = 3 * 2**20  # the daemon carries 4 MiB
DIGEST_SIZE = 12
_FRAMING = 64
_MOST_OVERHEARD = 32
_FULL_FOR = 15 * 60.0  # a peer that was turned away has tried again by then


def weight(raw: bytes) -> int:
    return len(raw) + _FRAMING


def digest(raw: bytes) -> bytes:
    return hashlib.sha256(raw).digest()[:DIGEST_SIZE]


class RecordStore:
    """The verified records that one node holds as a replica, within fixed limits."""

    def __init__(self, on_change: Callable[[bytes], None] = lambda key: None, capacity: int = TOTAL_CAPACITY) -> None:
        self.rejected: Counter[str] = Counter()
        self.reserved: set[bytes] = set()
        """The keys of the run that this node follows. They are exempt from `capacity`, so nobody can crowd them out."""
        self.watched: set[bytes] = set()
        self.overheard: deque[Record] = deque(maxlen=_MOST_OVERHEARD)
        """The verified records that were offered under `watched` keys, including those that were not kept."""
        self.report_quota: int | None = None
        self._on_change = on_change
        self._capacity = capacity
        self._id = secrets.token_hex(8)
        self._last_mark = 0
        self._records: dict[bytes, dict[bytes, tuple[int, Record]]] = {}  # each key's are in the order of their marks
        self._weights: Counter[bytes] = Counter()
        self._total_weight = 0
        self._reports: Counter[bool] = Counter()  # by whether their key was reserved
        self._turned_away_at: dict[bytes, float] = {}

    def offer(self, key: bytes, raw: bytes, now: float) -> bool:
        """Store a record if it is valid and newer, by its signed subkey and expiry. Returns whether it is now held."""
        try:
            record = verify(raw, key, now)
        except Rejected as rejection:
            self.rejected[rejection.reason] += 1
            return False
        if key in self.watched and record not in self.overheard:
            self.overheard.append(record)
        _, old = self._records.get(key, {}).get(record.subkey, (0, None))
        if old is not None and record.expires_at <= old.expires_at <= latest_expiry(old.kind, now):
            return old.raw == raw
        growth = weight(raw) - (weight(old.raw) if old else 0)
        if growth > 0 and not self._has_room(record, growth, newcomer=old is None):
            self.rejected["full"] += 1
            if key in self.reserved or key in self._records:
                self._turned_away_at[key] = now
            return False
        self._last_mark += 1
        records = self._records.setdefault(key, {})
        records.pop(record.subkey, None)
        records[record.subkey] = self._last_mark, record
        self._grow(key, growth)
        self._reports[key in self.reserved] += old is None and record.kind == Kind.REPORT
        self._on_change(key)
        return True

    def under(self, key: bytes, now: float) -> list[Record]:
        return [record for _, record in self._records.get(key, {}).values() if record.expires_at > now]

    def changes(self, since: ChangesRequest, now: float, room: float = REPLY_CAPACITY) -> Changes:
        """The records stored after the caller's marks. The cost grows with their number, not with the store's size."""
        shards = []
        have = {since.have[at : at + DIGEST_SIZE] for at in range(0, len(since.have), DIGEST_SIZE)}
        for key, mark in since.marks:
            mark = mark if since.store_id == self._id else 0
            news = []
            records = []
            for entry in reversed(self._records.get(key, {}).values()):
                if entry[0] <= mark:
                    break
                news.append(entry)
            while news and room > 0:
                mark, record = news.pop()
                if record.expires_at > now and not (have and digest(record.raw) in have):
                    records.append(record.raw)
                    room -= weight(record.raw)
            full = now - self._turned_away_at.get(key, -_FULL_FOR) < _FULL_FOR
            shards.append(Shard(key=key, mark=mark, records=records, more=bool(news), full=full))
        return Changes(store_id=self._id, shards=shards)

    def __iter__(self) -> Iterator[Record]:
        return (record for records in self._records.values() for _, record in records.values())

    def sweep(self, now: float) -> None:
        for record in [record for record in self if record.expires_at <= now]:
            del self._records[record.key][record.subkey]
            self._grow(record.key, -weight(record.raw))
            if not self._records[record.key]:
                del self._records[record.key], self._weights[record.key]
        self._reports = Counter(record.key in self.reserved for record in self if record.kind == Kind.REPORT)
        self._turned_away_at = {key: at for key, at in self._turned_away_at.items() if now - at < _FULL_FOR}

    def _has_room(self, record: Record, growth: int, *, newcomer: bool) -> bool:
        ours = record.key in self.reserved
        quota = self.report_quota
        if newcomer and record.kind == Kind.REPORT and quota is not None and self._reports[ours] >= quota:
            return False
        # Records already under a full key may still grow a little, as their counters gain digits.
        key_capacity = KEY_CAPACITY if newcomer else KEY_CAPACITY + KEY_CAPACITY // 6
        fits_store = ours or self._total_weight + growth <= self._capacity
        return fits_store and self._weights[record.key] + growth <= key_capacity

    def _grow(self, key: bytes, growth: int) -> None:
        self._weights[key] += growth
        self._total_weight += growth
