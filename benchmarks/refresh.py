"""A real coordinator's turn, beside the bare verification of the same records."""

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import mean
from typing import Any

import psutil
from crowd import Crowd
from measuring import LOOPBACK, RUN, check, cpu_cost, elsewhere, family, megabytes

import swarmpulse

IDLE_TURNS = 4  # every fourth also looks for stock records


@contextmanager
def quiet_coordinator() -> Iterator[swarmpulse.Coordinator]:
    """It takes a turn only when asked. The period is long, since one machine must send the whole swarm's reports."""
    options = {"host_maddrs": LOOPBACK, "dashboard": "off", "public": True, "report_period": 300, "max_samples": 10**15}
    with tempfile.TemporaryDirectory() as folder, swarmpulse.coordinate(RUN, state_dir=folder, **options) as running:
        running._refresh._turns.close(timeout=60)
        yield running


def clocked(owner: object, method: str, times: dict[str, float]) -> None:
    original: Callable[..., Any] = getattr(owner, method)

    def timed(*args: object) -> object:
        began = time.process_time()
        result = original(*args)
        times[method] = time.process_time() - began
        return result

    setattr(owner, method, timed)


def measure(sizes: list[int], rounds: int) -> dict[int, dict[str, Any]]:
    """Times are the least of the rounds: on a shared machine, noise only adds. With none, the first read is timed."""
    results, times = {}, dict[str, float]()
    with (
        quiet_coordinator() as coordinator,
        elsewhere(Crowd, coordinator.addresses, coordinator._context.spec) as crowd,
    ):
        helpers, aggregator = family(coordinator._context.node.dht.pid), coordinator._refresh._aggregator
        parts = (
            (coordinator._refresh, "_turn"),
            (aggregator, "take"),
            (aggregator._reader, "read"),
            (coordinator._context.database, "save_turn"),
        )
        for owner, method in parts:
            clocked(owner, method, times)
        crowd("grow_to", 0)
        coordinator._refresh._turn()
        idle_memory = megabytes([psutil.Process(), *helpers])
        for size in sizes:
            crowd("grow_to", size)
            turns, floors, memory = [], [], []
            for _ in range(1 + rounds):  # in the first, most of them are new
                samples = crowd("report")
                turns.append({"all": cpu_cost(coordinator._refresh._turn, helpers), **times})
                for _ in range(size // 20_000):  # so much news takes several turns to fetch
                    if not coordinator.status().complete:
                        turns[-1]["all"] += cpu_cost(coordinator._refresh._turn, helpers)
                floors.append(crowd("floor"))
                status = coordinator.status()
                check(status.complete and len(status.peers) == size, f"{len(status.peers)} of {size} peers were read")
                check(status.samples_total == samples, f"{status.samples_total} of {samples} samples were counted")
                memory.append(round(megabytes([psutil.Process(), *helpers]) - idle_memory))
            best = min(turns[-rounds:], key=lambda turn: turn["all"])
            results[size] = {
                "refresh": best["all"],
                "floor": min(floors[-rounds:]),
                "parts": {
                    "transport": best["all"] - best["_turn"],
                    "verify, validate and enter": best["read"],
                    "aggregate": best["take"] - best["read"],
                    "store": best["save_turn"],
                    "decide and publish": best["_turn"] - best["take"] - best["save_turn"],
                },
                "idle": min(
                    mean(cpu_cost(coordinator._refresh._turn, helpers) for _ in range(IDLE_TURNS))
                    for _ in range(rounds or 1)
                ),
                "megabytes": memory,
                "bytes": crowd("bytes_per_report", 200),
            }
    return results
