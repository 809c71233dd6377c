"""Reads the records of unmodified hivemind trainers. Each is judged alone, and verified only once."""

from collections import Counter
from collections.abc import Container
from typing import TYPE_CHECKING

from swarmpulse.swarm.metrics.stock import Sighting
from swarmpulse.swarm.protocol.records import Rejected

if TYPE_CHECKING:
    from swarmpulse.swarm.dht.node import Node
    from swarmpulse.swarm.dht.stock import StockEntry

_TURNS_PER_IDLE_READ = 4  # most runs have no stock records


class StockReader:
    """Reads the records of trainers that use hivemind's own recipe, and not swarmpulse."""

    def __init__(self, node: "Node", prefix: str) -> None:
        from swarmpulse.swarm.dht.stock import key_of

        self.prefix = prefix
        self._node = node
        self._metrics_key = key_of(prefix, "metrics")
        self._keys = [self._metrics_key, key_of(prefix, "progress")]
        self._judged: dict[StockEntry, Sighting | None] = {}
        self._given: dict[str, Sighting] = {}
        self._skips = -1

    def read(self, ours: Container[str], rejected: Counter[str], now: float) -> tuple[list[Sighting], bool]:
        """The changed sightings, and whether all could be read. `ours` are swarmpulse peers' stock IDs, to skip."""
        self._skips = (self._skips + 1) % _TURNS_PER_IDLE_READ
        if self._skips and not self._judged:
            return [], True
        entries, complete = self._node.fetch_stock(self._keys)
        self._judged = {
            entry: self._judged[entry] if entry in self._judged else self._judge(entry, ours, rejected, now)
            for entry in sorted((each for each in entries if not each.expires_at <= now), key=lambda each: each[3])
        }
        metrics, progress = (
            {each.peer_id: each for entry, each in self._judged.items() if each and entry.key == key}
            for key in self._keys
        )
        # A trainer's metrics say more than its optimizer's progress, except when that is a goodbye.
        current = progress | metrics | {peer: each for peer, each in progress.items() if each.metrics is None}
        changed = [each for peer, each in current.items() if self._given.get(peer) != each]
        self._given = current
        return changed, complete

    def _judge(self, entry: "StockEntry", ours: Container[str], rejected: Counter[str], now: float) -> Sighting | None:
        from swarmpulse.swarm.dht.stock import open_entry, signer_of

        try:
            peer_id = signer_of(entry.subkey)
            return None if peer_id in ours else Sighting(peer_id, open_entry(entry, now), entry.expires_at)
        except Rejected as rejection:
            rejected[rejection.reason] += 1
            return None
