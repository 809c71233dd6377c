"""Reading the dictionaries that hivemind's optimizer keeps in the DHT."""

from typing import Any

from hivemind import DHT
from hivemind.utils.timed_storage import ValueWithExpiration

DHT_TIMEOUT = 5.0


def read_subkeys(dht: DHT, key: str) -> dict[object, Any]:
    """The values under a DHT key, by subkey. Raises `TimeoutError`."""
    found = dht.get(key, latest=True, return_future=True).result(DHT_TIMEOUT)
    entries = found.value if found is not None and isinstance(found.value, dict) else {}
    return {subkey: entry.value for subkey, entry in entries.items() if isinstance(entry, ValueWithExpiration)}
