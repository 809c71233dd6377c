"""How soon commands answer, and what a peer costs beside a bare hivemind.DHT."""

import subprocess
import sys
import tempfile
import time
from functools import partial
from statistics import median

import psutil
from measuring import LOOPBACK, RUN, family, wait_until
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


def measure() -> dict[str, float]:
    results, options = {}, {"host_maddrs": LOOPBACK, "dashboard": "off", "refresh_period": 0.1}
    with tempfile.TemporaryDirectory() as folder, swarmpulse.coordinate(RUN, state_dir=folder, **options) as running:
        for name, script in ("peer", PEER), ("bare_dht", BARE):
            began, command = time.perf_counter(), [sys.executable, "-c", script, *running.addresses, f"{folder}/peer"]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
            with subprocess.Popen(command, text=True, **pipes) as process:
                next(line for line in process.stdout if line == "up\n")
                wait_until(lambda: running.status().samples_total, 60, "the first report was not counted")
                results[f"{name}_seconds"] = time.perf_counter() - began
                # Libraries that are mapped from files are shared with this process, so only the rest is counted.
                results[f"{name}_megabytes"] = sum(map(anonymous_bytes, family(process.pid))) / 1e6
        results["help_seconds"] = command_time("--help")
        results["status_seconds"] = command_time("status", "--state_dir", folder)
    return results


def anonymous_bytes(process: psutil.Process) -> int:
    with open(f"/proc/{process.pid}/smaps_rollup") as rollup:
        return sum(1024 * int(line.split()[1]) for line in rollup if line.startswith("Pss_Anon"))
