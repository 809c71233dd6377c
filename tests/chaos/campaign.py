"""A seeded campaign of faults on real processes. It needs root, and runs in namespaces of its own.

python tests/chaos/campaign.py [--faults 200] [--seed N]
python tests/chaos/campaign.py --soak 30       minutes of churn, after which resources must have levelled off
python tests/chaos/campaign.py --slow_link     no faults, but 100 ms of delay and 2% loss each way
"""

import argparse
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

sys.path.insert(1, TESTS := str(Path(__file__).parent.parent))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), TESTS]))

_INSIDE = "SWARMPULSE_CHAOS_INSIDE"
FAULTS_PER_SCHEDULE = 25


def give_an_order(world, rng):
    from swarmpulse import ConfigError

    host, order = rng.choice(world.coordinators), rng.choice(["pause", "resume", "resume", "resume", "checkpoint"])
    with suppress(ConfigError):  # its disk may be full
        host.order(order, reason=f"{order} during faults")


def next_faults(world, rng):
    """One fault or two at once. A peer is killed only in a calm, or its loss would have no bound."""
    import faults

    first, (host, other) = (
        rng.choice(faults.ON_A_HOST * 2 + faults.ON_THE_NETWORK + faults.BY_THEMSELVES),
        rng.sample(world.roles, 2),
    )
    if first in faults.BY_THEMSELVES or (first is faults.kill_role and host in world.peers):
        world.await_calm()
        return [first(world, rng, *[host] * (first in faults.ON_A_HOST))]
    second = rng.choice([each for each in faults.ON_A_HOST[1:] + faults.ON_THE_NETWORK if each is not first])
    return [
        fault(world, rng, *[where] * (fault in faults.ON_A_HOST)) for fault, where in ((first, host), (second, other))
    ]


def run_schedule(world, rng, count):
    done = 0
    while done < count:
        begun = next_faults(world, rng)[: count - done]
        for fault in begun:
            print(f"  {time.strftime('%H:%M:%S')} {next(fault)}", flush=True)
        if rng.random() < 0.5:
            give_an_order(world, rng)
        time.sleep(rng.choice([1, 2, 3, 4, 9]))  # how long they last
        for fault in reversed(begun):
            next(fault, None)
        done += len(begun)


def main(args, folder):
    from invariants import check_all
    from soak import soak
    from world import World

    link = {"delay": 0.1, "loss": 0.02} if args.slow_link else {}
    faults, survived = 0 if args.soak or args.slow_link else args.faults, 0
    for schedule in range(max(1, -(-faults // FAULTS_PER_SCHEDULE))):
        rng, count = random.Random(args.seed + schedule), min(FAULTS_PER_SCHEDULE, faults - survived)
        print(f"Schedule with seed {args.seed + schedule}", flush=True)
        with World(folder / str(schedule), rng, args.loops, args.trainers, args.method, **link) as world:
            try:
                world.start()
                run_schedule(world, rng, count)
                if args.soak:
                    soak(world, rng, 60 * args.soak)
                print(f"  All invariants hold. Every peer's answer to the stop was in after {check_all(world):.1f} s.")
            except (AssertionError, subprocess.TimeoutExpired) as error:
                print(f"BROKEN: {error}\nSeed {args.seed}: {survived} faults survived. The logs are in {world.folder}")
                print(f"To repeat that schedule: --seed {args.seed + schedule} --faults {count}")
                return 1
        survived += count
    print(f"Seed {args.seed}: {survived} faults survived.")
    shutil.rmtree(folder)
    return 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--loops", type=int, default=3, help="peers that only count")
    parser.add_argument("--trainers", type=int, default=2, help="peers that train, average and save")
    parser.add_argument("--method", choices=["sparse", "allreduce"], default="sparse", help="how they do that")
    parser.add_argument("--soak", type=float, metavar="MINUTES")
    parser.add_argument("--slow_link", action="store_true")
    arguments = parser.parse_args()
    if os.geteuid() != 0:
        parser.error("it makes network namespaces and mounts, so run it as root")
    if _INSIDE not in os.environ:  # whatever it makes from here on goes away with it
        os.execvpe("unshare", ["unshare", "--mount", "--net", sys.executable, *sys.argv], os.environ | {_INSIDE: "1"})
    os.makedirs("/run/netns", exist_ok=True)
    subprocess.run(["mount", "-t", "tmpfs", "netns", "/run/netns"], check=True)
    sys.exit(main(arguments, Path(tempfile.mkdtemp(prefix="chaos-", dir="/tmp"))))
