"""What a plain hivemind node can do to our keys."""

import time
from functools import partial

from swarmpulse.swarm.dht import hivemind

DHTID, PeerID = hivemind.dht.DHTID, hivemind.p2p.PeerID


async def _store(target, key, value, expiry, subkey, in_cache, dht, node):
    key = DHTID.from_bytes(key)
    if target is None:
        return (node.protocol.cache if in_cache else node.protocol.storage).store(key, value, expiry, subkey)
    answers = await node.protocol.call_store(PeerID.from_base58(target), [key], [value], [expiry], [subkey], in_cache)
    return bool(answers and answers[0])


def store(dht, key, value, *, at=None, subkey=None, expiry=None, in_cache=False):
    """Store at the node with the ID `at`, or in the plain node's own storage."""
    return dht.run_coroutine(partial(_store, at, key, value, expiry or time.time() + 600, subkey, in_cache))
