"""The runs that are too long for `make bench`. Each checks its result, and prints its figures.

python benchmarks/large.py nodes [80]           real peers, each with its own node and daemon, under churn
python benchmarks/large.py identities [100000]  multiplexed identities
"""

import argparse
import contextlib
import io
import random
import tempfile
import time
from pathlib import Path

import psutil
from loguru import logger
from measuring import LOOPBACK, RUN, check, family, megabytes, wait_until

import swarmpulse


def nodes(count: int = 80) -> None:
    """Each joins through a random earlier one, and a third are clients. Then a quarter are replaced."""
    rng, peers, samples = random.Random(0), list[swarmpulse.Peer](), 0
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        options = {"host_maddrs": LOOPBACK, "dashboard": "off"}
        coordinator = stack.enter_context(swarmpulse.coordinate(RUN, state_dir=folder / "run", **options))

        def work() -> None:
            nonlocal samples
            for peer in peers:
                peer.report(step=1, loss=2.0, samples=10)
                samples += 10
                check(not peer.should_stop(), "it was interrupted")  # the peers catch the signals

        for number in range(count + count // 4):
            if number >= count:
                leaving = peers.pop(rng.randrange(len(peers)))
                leaving.close()
            through = rng.choice([coordinator, *(each for each in peers if each.addresses)]).addresses
            options = {"state_dir": folder / str(number), "host_maddrs": LOOPBACK, "client_mode": number % 3 == 2}
            with contextlib.redirect_stdout(io.StringIO()):
                peers.append(stack.enter_context(swarmpulse.join(through, **options)))
            work()
            print(f"{number + 1} have joined", end="\r", flush=True)
        began = time.monotonic()
        wait_until(lambda: coordinator.status().samples_total == samples, 120, "not all work was counted")
        status = coordinator.status()
        check((status.active_peers, len(status.peers)) == (count, count + count // 4), "not all peers were counted")
        print(
            f"{count} nodes, {count // 4} replaced: exact totals {time.monotonic() - began:.1f} s after the last step"
        )
        print(f"{megabytes(family(psutil.Process().pid)):.0f} MB in all")
        began, waiting = time.monotonic(), list(peers)
        coordinator.stop()

        def all_know() -> bool:
            waiting[:] = [peer for peer in waiting if peer._link.participant.orders.stop is None]
            return not waiting

        wait_until(all_know, 120, "not all peers got the stop")
        print(f"all had the stop after {time.monotonic() - began:.2f} s")
        check(all(peer.should_stop() for peer in peers), "a peer did not stop")


def identities(count: int = 100_000) -> None:
    import refresh

    print(refresh.measure([count], rounds=0)[count])


if __name__ == "__main__":
    runs = {run.__name__: run for run in (nodes, identities)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", choices=runs)
    parser.add_argument("count", type=int, nargs="?")
    args = parser.parse_args()
    logger.remove()
    runs[args.run](*filter(None, [args.count]))
