"""The recipe of hivemind's examples, on hivemind's own nodes: one key, RSA subkeys, `store` and `get`."""

import itertools
import math
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from statistics import median
from typing import Any

from cryptography.hazmat.primitives.asymmetric import rsa
from measuring import LOOPBACK, RUN, check, cpu_cost, family, loopback_bytes

import swarmpulse
from swarmpulse.swarm.dht import hivemind
from swarmpulse.swarm.dht.stock import StockEntry, StockSigner

NODES, REPLICAS, KEY = 8, 5, f"{RUN}_metrics"
METRICS = swarmpulse.LocalMetrics(step=1, samples_per_second=29.5, samples_accumulated=64, loss=5.9, mini_steps=2)


def signers(count: int) -> Iterator[StockSigner]:
    """Distinct 2048-bit keys from pairs of a few primes. Generating each afresh would take minutes."""
    fresh = [rsa.generate_private_key(65537, 2048).private_numbers() for _ in range(math.isqrt(count // 2) + 2)]
    for p, q in itertools.islice(itertools.combinations([n for each in fresh for n in (each.p, each.q)], 2), count):
        d = pow(65537, -1, (p - 1) * (q - 1))
        numbers = rsa.RSAPrivateNumbers(
            p, q, d, d % (p - 1), d % (q - 1), pow(q, -1, p), rsa.RSAPublicNumbers(65537, p * q)
        )
        key = object.__new__(hivemind.utils.crypto.RSAPrivateKey)
        key._private_key = numbers.private_key(unsafe_skip_rsa_key_validation=True)
        yield StockSigner(key)


async def _plant(entries: list[StockEntry], dht: Any, node: Any) -> bool:
    """Straight to the replicas: with `store`, filling the key would itself take quadratic time."""
    key = hivemind.dht.DHTID.from_bytes(entries[0].key)
    replicas = (await node.find_nearest_nodes([key], k_nearest=REPLICAS, exclude_self=True))[key].values()
    columns = [[key] * len(entries), *zip(*((each.raw, each.expires_at, each.subkey) for each in entries), strict=True)]
    return all([all(await node.protocol.call_store(peer, *map(list, columns)) or [False]) for peer in replicas])


def start(stack: ExitStack, seeds: list[Any], *, client_mode: bool) -> Any:
    # With hivemind's timeout of 3 s, reads of a large key would fail instead of being measured.
    options = {"host_maddrs": [LOOPBACK], "nat_port_map": False, "wait_timeout": 120, "client_mode": client_mode}
    dht = hivemind.DHT(seeds, record_validators=swarmpulse.make_validators(RUN)[0], start=True, **options)
    stack.callback(dht.shutdown)
    return dht


def measure(sizes: list[int], rounds: int) -> dict[int, dict[str, float]]:
    results, keys, planted = {}, signers(max(sizes)), 0
    with ExitStack() as stack:
        seeds = start(stack, [], client_mode=False).get_visible_maddrs()
        for _ in range(NODES - 1):
            start(stack, seeds, client_mode=False)
        monitor, trainer = (start(stack, seeds, client_mode=True) for _ in range(2))
        store = partial(trainer.store, KEY, METRICS.dict(), subkey=swarmpulse.make_validators(RUN)[1])
        for size in sizes:
            while planted < size - 1:  # the trainer is one more
                batch = [
                    each.sign(RUN, METRICS, time.time() + 3600)
                    for each in itertools.islice(keys, min(8, size - 1 - planted))
                ]
                check(trainer.run_coroutine(partial(_plant, batch)), "a stock record was refused")
                planted += len(batch)
            reads, sent = [], []
            for _ in range(rounds):
                before = loopback_bytes()
                check(store(expiration_time=time.time() + 3600), "a stock publish failed")
                sent.append(loopback_bytes() - before)
                reads.append(cpu_cost(partial(read, monitor, size), family(monitor.pid)))
            results[size] = {"read": min(reads), "bytes": median(sent)}
    return results


def read(monitor: Any, size: int) -> None:
    found = monitor.get(KEY, latest=True)
    metrics = [swarmpulse.LocalMetrics.parse_obj(each.value) for each in found.value.values()] if found else []
    check(len(metrics) == size, f"the stock monitor read {len(metrics)} of {size} peers")
