"""At the end of a run, all peers take the same weights.

A failed or partial last round leaves peers with different weights, and no later round will mend that. So each peer
posts a mark. The best mark is the highest step, then the largest group in that step's round. Whoever differs downloads
those weights, and everyone stays until all marks agree, which also lets stragglers finish.
"""

import contextlib
import time
from typing import Any, NamedTuple

from hivemind.utils.timed_storage import get_dht_time

from swarmpulse.swarm.hive.optimizer import SwarmOptimizer
from swarmpulse.swarm.weights import fingerprint

_DHT_TIMEOUT = 5.0
_MAX_DOWNLOADS = 4


class _Mark(NamedTuple):
    step: int
    group_size: int
    fingerprint: str
    serves: bool

    @property
    def priority(self) -> float:
        """hivemind downloads from the highest priority. This one orders as marks do, and is below the next step."""
        return self.step + 1 - 1 / (self.group_size + 1 + int(self.fingerprint, 16) / 2**64)


def settle(optimizer: SwarmOptimizer, timeout: float) -> bool:
    """Whether all peers that were still there agreed within `timeout`."""
    give_up = time.monotonic() + timeout
    optimizer.take_model_weights()  # what we serve must be what we mark
    mine, downloads = _own_mark(optimizer, optimizer.group_size), 0
    while time.monotonic() < give_up and not optimizer.state_averager.abandoned.is_set() and not optimizer.cut_off:
        with contextlib.suppress(OSError):  # a timeout is one
            marks = _exchange(optimizer, mine)
            if None not in marks:
                posted = [mine, *filter(None, marks)]
                if all((mark.step, mark.fingerprint) == (mine.step, mine.fingerprint) for mark in posted):
                    return True
                best = max((mark for mark in posted if mark.serves), default=None)
                if best is None or best.step < mine.step - 1:
                    return False  # a client cannot send its weights, and must not trade them for far earlier ones
                if (best.step, best.fingerprint) != (mine.step, mine.fingerprint):
                    if (downloads := downloads + 1) > _MAX_DOWNLOADS:
                        return False
                    mine = _download(optimizer, mine, best, give_up - time.monotonic())
                    continue
        time.sleep(optimizer.tracker.min_refresh_period)
    return False


def _own_mark(optimizer: SwarmOptimizer, group_size: int) -> _Mark:
    weights = fingerprint(optimizer.state_averager.main_parameters)
    mark = _Mark(optimizer.local_epoch, group_size, weights, not optimizer.client_mode)
    if mark.serves:
        optimizer.state_averager.state_sharing_priority = mark.priority
    return mark


def _download(optimizer: SwarmOptimizer, mine: _Mark, best: _Mark, timeout: float) -> _Mark:
    averager = optimizer.state_averager
    averager.local_epoch = min(mine.step, best.step)  # hivemind refuses state from an earlier step
    averager.load_state_from_peers(timeout=max(timeout, 0.1))
    if fingerprint(averager.main_parameters) == best.fingerprint:
        averager.local_epoch = best.step
        return _own_mark(optimizer, best.group_size)
    time.sleep(optimizer.tracker.default_refresh_period)  # the best peer's priority may not be in the DHT yet
    return _own_mark(optimizer, 0)


def _exchange(optimizer: SwarmOptimizer, mine: _Mark) -> list[_Mark | None]:
    """Post our mark, and return that of each other peer in hivemind's progress record, or None where there is none."""
    dht, key, own_id = optimizer.dht, f"{optimizer.run_id}_final", optimizer.dht.peer_id.to_bytes()
    expiry = get_dht_time() + optimizer.tracker.metadata_expiration
    dht.store(key, list(mine), expiry, subkey=own_id, return_future=True).result(_DHT_TIMEOUT)
    marks = _read(dht, key)
    present = {each["peer_id"] for each in _read(dht, optimizer.tracker.training_progress_key).values() if each}
    return [_as_mark(marks.get(peer)) for peer in present - {own_id}]


def _read(dht: Any, key: str) -> dict[bytes, Any]:
    found = dht.get(key, latest=True, return_future=True).result(_DHT_TIMEOUT)
    entries = found.value if found is not None and isinstance(found.value, dict) else {}
    return {subkey: getattr(entry, "value", None) for subkey, entry in entries.items()}


def _as_mark(value: object) -> _Mark | None:
    match value:
        case [int(step), int(group_size), str(weights), bool(serves), *_] if step >= 0 and 0 <= group_size < 10**6:
            return _Mark(step, group_size, weights, serves)
    return None
