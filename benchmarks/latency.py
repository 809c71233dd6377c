"""How long a stop takes to reach real peers on loopback, and how long reporting holds the training thread.

python benchmarks/latency.py [--peers 8] [--runs 10]
"""

import argparse
import contextlib
import io
import statistics
import tempfile
import time
from pathlib import Path

from loguru import logger

import swarmpulse

LOOPBACK = "/ip4/127.0.0.1/tcp/0"
CALLS = 20_000


def one_run(folder: Path, count: int) -> tuple[list[float], float]:
    """Each peer has its own node and daemon. Half are in client mode, and each joins through a full peer before it."""
    with contextlib.ExitStack() as stack, contextlib.redirect_stdout(io.StringIO()):
        coordinator = stack.enter_context(swarmpulse.coordinate("bench", state_dir=folder, host_maddrs=LOOPBACK))
        peers, addresses = [], coordinator.addresses
        for number in range(count):
            options = {"state_dir": folder / str(number), "host_maddrs": LOOPBACK, "client_mode": number % 2 == 1}
            peers.append(stack.enter_context(swarmpulse.join(addresses, **options)))
            addresses = peers[-1].addresses or addresses
        began = time.perf_counter()
        for step in range(CALLS):
            peers[0].report(step=step, loss=1.0, samples=8, tokens=512)
            peers[0].should_stop()
        call_time = (time.perf_counter() - began) / CALLS

        began, delays = time.perf_counter(), {}
        coordinator.stop()
        while len(delays) < count:
            if time.perf_counter() - began > 30:
                raise SystemExit(f"Only {len(delays)} of {count} peers got the stop.")
            for peer in peers:
                if peer.id not in delays and peer.should_stop():
                    delays[peer.id] = time.perf_counter() - began
            time.sleep(0.001)
    return list(delays.values()), call_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=int, default=8)
    parser.add_argument("--runs", type=int, default=10)
    args = parser.parse_args()
    logger.remove()
    with tempfile.TemporaryDirectory() as folder:
        runs = [one_run(Path(folder, str(number)), args.peers) for number in range(args.runs)]
    delays = [1000 * delay for run, _ in runs for delay in run]
    print(f"stop, {len(delays)} peers: median {statistics.median(delays):.0f} ms, max {max(delays):.0f} ms")
    print(f"report() plus should_stop(): {1e6 * statistics.median(call for _, call in runs):.1f} microseconds")


if __name__ == "__main__":
    main()
