"""At the end of a run, all peers take the same weights.

A failed or partial last round leaves peers with different weights, and no later round will mend that. So each peer
posts a `Mark` that describes its weights. Whoever differs from the best one downloads those weights, and everyone stays
until all marks agree, which also lets stragglers finish.
"""

import contextlib
import time
from collections.abc import Callable

from hivemind.utils.timed_storage import get_dht_time

from swarmpulse.swarm.allreduce.final_weights import Mark, final_weights
from swarmpulse.swarm.allreduce.peer.dht_records import DHT_TIMEOUT, read_subkeys
from swarmpulse.swarm.allreduce.peer.optimizer import SwarmOptimizer
from swarmpulse.swarm.protocol.fingerprint import fingerprint

_MAX_DOWNLOADS = 4


def sync_final_weights(optimizer: SwarmOptimizer, cancelled: Callable[[], bool], timeout: float) -> bool:
    """Returns whether all remaining peers agreed on their weights. Our downloads do not count towards `timeout`."""
    give_up = time.monotonic() + timeout
    optimizer.weights.take_from_model()  # so that the weights we serve are those that our mark describes
    mine = _own_mark(optimizer, optimizer.group_size)
    downloads = 0
    while time.monotonic() < give_up and not cancelled():
        with contextlib.suppress(OSError):  # a timeout is one
            marks = _exchange(optimizer, mine)
            others = list(filter(None, marks))
            if len(others) == len(marks):
                if all(map(mine.same_weights, others)):
                    return True
                if (best := final_weights(mine, others)) is None:
                    return False
                if not mine.same_weights(best):
                    if (downloads := downloads + 1) > _MAX_DOWNLOADS:
                        return False
                    began = time.monotonic()
                    mine = _download(optimizer, mine, best)
                    give_up += time.monotonic() - began
                    continue
        time.sleep(optimizer.tracker.min_refresh_period)
    return False


def _own_mark(optimizer: SwarmOptimizer, group_size: int) -> Mark:
    weights = fingerprint(optimizer.state_averager.main_parameters)
    mark = Mark(optimizer.local_epoch, group_size, weights, not optimizer.client_mode)
    if mark.serves:
        optimizer.state_averager.state_sharing_priority = mark.priority
    return mark


def _download(optimizer: SwarmOptimizer, mine: Mark, best: Mark) -> Mark:
    averager = optimizer.state_averager
    averager.local_epoch = min(mine.step, best.step)  # hivemind refuses state from an earlier step
    averager.load_state_from_peers()
    if fingerprint(averager.main_parameters) == best.fingerprint:
        averager.local_epoch = best.step
        return _own_mark(optimizer, best.group_size)
    time.sleep(optimizer.tracker.default_refresh_period)  # the best peer's priority may not be in the DHT yet
    return _own_mark(optimizer, 0)


def _exchange(optimizer: SwarmOptimizer, mine: Mark) -> list[Mark | None]:
    """Post our mark, and return that of each other peer in hivemind's progress record, or None where there is none."""
    dht = optimizer.dht
    key = f"{optimizer.run_id}_final"
    own_id = dht.peer_id.to_bytes()
    expiry = get_dht_time() + optimizer.tracker.metadata_expiration
    dht.store(key, list(mine), expiry, subkey=own_id, return_future=True).result(DHT_TIMEOUT)
    marks = read_subkeys(dht, key)
    present = {each["peer_id"] for each in read_subkeys(dht, optimizer.tracker.training_progress_key).values() if each}
    return [_as_mark(marks.get(peer)) for peer in present - {own_id}]


def _as_mark(value: object) -> Mark | None:
    match value:
        case [int(step), int(group_size), str(weights), bool(serves), *_] if step >= 0 and 0 <= group_size < 10**6:
            return Mark(step, group_size, weights, serves)
    return None
