"""Routes a DHT node's stores and finds for swarmpulse's keys to a `RecordStore`, and leaves other keys to hivemind.

hivemind's own storage lets a plain value wipe a dictionary, lets one cached record hide it, accepts any size and
expiry, drops a record early when an older one is replayed, and grows with every overwrite.
"""

import time
from typing import Any

from hivemind.dht.protocol import DHTProtocol
from hivemind.dht.routing import DHTID
from hivemind.dht.storage import DHTLocalStorage, DictionaryDHTValue
from hivemind.utils.timed_storage import ValueWithExpiration

from swarmpulse.swarm.protocol.record_store import RecordStore
from swarmpulse.swarm.protocol.records import KEY_SUFFIX

_SUFFIX = int.from_bytes(KEY_SUFFIX)
_SUFFIX_MASK = 2 ** (8 * len(KEY_SUFFIX)) - 1
_MAX_FOUND = 1000  # a reply fits this many of the largest reports. Our own readers page through changes instead


def install_record_store(protocol: DHTProtocol, record_store: RecordStore) -> None:
    protocol.storage = _Storage(protocol.storage, record_store)
    protocol.cache = _Storage(protocol.cache, None)


class _Storage(DHTLocalStorage):
    def __init__(self, replaced: DHTLocalStorage, record_store: RecordStore | None) -> None:
        self.__dict__.update(vars(replaced))
        self._record_store = record_store

    def store(self, key: DHTID, value: Any, expiration_time: float, subkey: Any = None) -> bool:
        if key & _SUFFIX_MASK == _SUFFIX:
            return self._offer(key, value)
        return bool(super().store(key, value, expiration_time, subkey))

    def store_subkey(self, key: DHTID, subkey: Any, value: Any, expiration_time: float) -> bool:
        if key & _SUFFIX_MASK == _SUFFIX:
            return self._offer(key, value)
        return bool(super().store_subkey(key, subkey, value, expiration_time))

    def get(self, key: DHTID) -> ValueWithExpiration | None:
        if key & _SUFFIX_MASK != _SUFFIX:
            return super().get(key)
        records = self._record_store.under(key.to_bytes(), time.time()) if self._record_store is not None else []
        records = records[-_MAX_FOUND:]
        if not records:
            return None
        found = DictionaryDHTValue()
        found.data = {record.subkey: ValueWithExpiration(record.raw, record.expires_at) for record in records}
        found.latest_expiration_time = max(record.expires_at for record in records)
        return ValueWithExpiration(found, found.latest_expiration_time)

    def _offer(self, key: DHTID, value: Any) -> bool:
        if self._record_store is None or not isinstance(value, bytes):
            return False
        return self._record_store.offer(key.to_bytes(), value, time.time())
