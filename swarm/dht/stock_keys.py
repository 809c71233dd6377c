"""Reading and writing the stock keys from inside the DHT process, without hivemind's quadratic `get` and `store`."""

import asyncio

from hivemind.dht.crypto import RSASignatureValidator
from hivemind.dht.node import DHTNode
from hivemind.dht.routing import DHTID
from hivemind.dht.storage import DictionaryDHTValue
from hivemind.utils.crypto import RSAPrivateKey

from swarmpulse.swarm.dht.replicas import Replicas
from swarmpulse.swarm.dht.stock import REPLICAS, StockEntry

_FIRST_PATIENCE = 8.0
_PATIENCE = 0.5


class StockKeys:
    """Reads and writes the DHT keys of hivemind's own recipe."""

    def __init__(self, node: DHTNode, replicas: Replicas) -> None:
        self._node = node
        self._replicas = replicas
        self._reading: asyncio.Task[tuple[set[StockEntry], bool]] | None = None
        self._last: tuple[set[StockEntry], bool] | None = None

    async def store(self, entry: StockEntry) -> None:
        await self._replicas.store(entry, REPLICAS, also=[])

    async def fetch(self, keys: list[bytes]) -> tuple[set[StockEntry], bool]:
        """The entries, and whether all were read. Anyone can bloat a key, so a slow read returns the last result."""
        self._reading = reading = self._reading or asyncio.create_task(self._read(keys))
        await asyncio.wait([reading], timeout=_PATIENCE if self._last else _FIRST_PATIENCE)
        if reading.done():
            self._reading = None
            self._last = reading.result()
        return self._last or (set(), False)

    def signing_key(self) -> RSAPrivateKey | None:
        validators = getattr(self._node.protocol.record_validator, "_validators", ())
        return next((each._private_key for each in validators if isinstance(each, RSASignatureValidator)), None)

    async def _read(self, keys: list[bytes]) -> tuple[set[StockEntry], bool]:
        found: set[StockEntry] = set()
        complete = True
        replies = await asyncio.gather(*(self._replicas.read(key, REPLICAS, blame=False) for key in keys))
        for key, answers in zip(keys, replies, strict=True):
            found.update(entry for entries in answers for entry in entries or ())
            own = self._node.protocol.storage.get(DHTID.from_bytes(key))
            if own is not None and isinstance(own.value, DictionaryDHTValue):
                items = own.value.items()
                found.update(
                    StockEntry(key, sub, *item) for sub, item in items if type(sub) is type(item.value) is bytes
                )
            elif answers and all(entries is None for entries in answers):
                complete = not await self._replicas.nearest(key, 1)  # silent replicas are no gap if all nodes have left
        return found, complete
