"""Peers come and go, while a coordinator, a replica and a peer that stay are watched."""

import signal
import time
from contextlib import suppress
from statistics import median

import psutil
from world import Broken

# How much the last quarter may exceed the third. The history is still filling then: its bound is hours away.
ALLOWED = {"MB of memory": 10, "threads": 4, "descriptors": 8, "MB of disk": 0.5}


def resources(host):
    with suppress(psutil.NoSuchProcess):
        family = host.family()
        used = [
            sum(each.memory_full_info().uss for each in family) / 1e6,
            sum(each.num_threads() for each in family),
            sum(each.num_fds() for each in family),
            psutil.disk_usage(host.disk).used / 1e6,
        ]
        return dict(zip(ALLOWED, used, strict=True))


def soak(world, rng, seconds):
    staying, *churning = world.peers
    readings, end, restarts = {host: [] for host in (world.owner, world.seed, staying)}, time.monotonic() + seconds, 0
    while time.monotonic() < end:
        host = rng.choice(churning)
        host.end(rng.choice([signal.SIGTERM, signal.SIGKILL]))
        host.start()
        host.await_start()
        restarts += 1
        time.sleep(10)
        world.await_calm()
        for watched, taken in readings.items():
            taken += filter(None, [resources(watched)])
    print(f"  {restarts} restarts. The median in each quarter:")
    growing = []
    for host, taken in readings.items():
        for name, allowed in ALLOWED.items():
            quarters = [
                median(each[name] for each in taken[n * len(taken) // 4 : (n + 1) * len(taken) // 4]) for n in range(4)
            ]
            print(f"  {host.name:<6}{name:<14}" + "".join(f"{each:8.1f}" for each in quarters))
            growing += [f"{host.name}: {name}"] * (quarters[3] - quarters[2] > allowed)
    if growing:
        raise Broken(f"these do not level off: {', '.join(growing)}")
