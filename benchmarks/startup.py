"""How soon commands answer, and what a peer costs beside a bare hivemind.DHT."""

import subprocess
import sys
import tempfile
import time
from functools import partial
from statistics import median

from measuring import LOOPBACK, RUN, anonymous_bytes, family, wait_until
from training import timed

import swarmpulse

PEER = f"""
import sys, swarmpulse
with swarmpulse.join(sys.argv[1], state_dir=sys.argv[2], host_maddrs="{LOOPBACK}") as peer:
    peer.report(step=1, loss=1.0, samples=1)
    print("up", flush=True)
    sys.stdin.read()
"""
BARE = f"""
import sys, hivemind
dht = hivemind.DHT([sys.argv[1]], host_maddrs=["{LOOPBACK}"], nat_port_map=False, start=True)
print("up", flush=True)
sys.stdin.read()
dht.shutdown()
"""


def command_time(*arguments: str) -> float:
    run = partial(subprocess.run, [sys.executable, "-m", "swarmpulse", *arguments], check=True, capture_output=True)
    return median(timed(run) for _ in range(5))


def start_once(script: str, running: swarmpulse.Coordinator, folder: str) -> tuple[float, float, float]:
    """The seconds until it is up, those until any work of its is counted, and its megabytes."""
    began = time.perf_counter()
    samples = running.status().samples_total + (script == PEER)
    command = [sys.executable, "-c", script, *running.addresses, f"{folder}/peer"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, text=True, **pipes) as process:
        next(line for line in process.stdout if line == "up\n")
        up = time.perf_counter() - began
        wait_until(lambda: running.status().samples_total >= samples, 60, "the first report was not counted")
        return up, time.perf_counter() - began, sum(map(anonymous_bytes, family(process.pid))) / 1e6


def measure() -> dict[str, float]:
    """Medians of five, at the default periods."""
    results = {}
    options = {"host_maddrs": LOOPBACK, "dashboard": "off", "public": True}
    with tempfile.TemporaryDirectory() as folder, swarmpulse.coordinate(RUN, state_dir=folder, **options) as running:
        for name, script in ("peer", PEER), ("bare_dht", BARE):
            up, counted, memory = map(
                median, zip(*(start_once(script, running, folder) for _ in range(5)), strict=True)
            )
            results |= {f"{name}_seconds": up, f"{name}_megabytes": memory}
            results.setdefault("counted_seconds", counted)
        results["help_seconds"] = command_time("--help")
        results["status_seconds"] = command_time("status", "--state_dir", folder)
    return results
