# ruff: noqa: E402
"""A plain hivemind node in the campaign's own network. On each SIGUSR1 it stores the worst it can under our keys."""

import itertools
import math
import random
import signal
import sys
import time

signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])  # before any thread starts

from support import make_decision
from swarmpulse.schemas.calls import Offer
from swarmpulse.schemas.decision import Decisions
from swarmpulse.swarm.dht import hivemind
from swarmpulse.swarm.network.subscriber import order_keys
from swarmpulse.swarm.protocol.identity import Identity, public_key_of
from swarmpulse.swarm.protocol.records import Kind, encode, report_keys, sign

host, seed, owner, instance = sys.argv[1:]
keys = order_keys(Offer(run_id="run", owner=owner), None) + report_keys("run")
rng, overheard = random.Random(0), {key: [] for key in keys}


def forgery():
    forger, body = (
        Identity(),
        encode(Decisions(in_force=[make_decision(instance=instance, number=999, reason="forged")])),
    )
    raw = sign(forger, Kind.DECISION, "run", body, time.time() + 29.9 * 86400).raw
    return forger.sign(raw[64:].replace(forger.public_key, public_key_of(owner)))


async def volley(dht, node):
    for key in keys:
        key_id = hivemind.dht.DHTID.from_bytes(key)
        targets = list(
            (await node.find_nearest_nodes([hivemind.dht.DHTID(key_id ^ 1)], k_nearest=3, exclude_self=True))
            .popitem()[1]
            .values()
        )
        for found in filter(None, [await node.protocol.call_find(target, [key_id]) for target in targets[:1]]):
            if (held := found[key_id][0]) is not None and hasattr(held.value, "items"):
                overheard[key] += [item.value for _, item in held.value.items()][:4]
        values = [b"junk", rng.randbytes(2**20 if key in keys[:3] else 500), forgery(), *overheard[key][:2]]
        for value, target in itertools.product(values, [None, *targets]):
            expiry, subkey = (
                rng.choice([time.time() + 600, time.time() + 1e9, math.inf]),
                rng.choice([None, value[78:118]]),
            )
            if target is None:
                rng.choice([node.protocol.storage, node.protocol.cache]).store(key_id, value, expiry, subkey)
            else:
                await node.protocol.call_store(target, [key_id], [value], [expiry], [subkey], rng.random() < 0.3)


plain = hivemind.DHT([seed], host_maddrs=[f"/ip4/{host}/tcp/4001"], nat_port_map=False, wait_timeout=1, start=True)
print("swarmpulse peer --initial_peers none", flush=True)
while signal.sigwait([signal.SIGUSR1]):
    plain.run_coroutine(volley)
    print("volley", flush=True)
