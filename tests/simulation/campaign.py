"""Simulated runs from consecutive seeds, until so many faults have struck. docs/simulation.md explains it.

python tests/simulation/campaign.py [--faults N] [--first_seed N] [--jobs N]
python tests/simulation/campaign.py --seed N [--set peers=1000 bursts=1]     replays one, and prints its log
"""

import argparse
import ast
import gc
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from loguru import logger

from support.simulation.outside import import_the_product
from support.simulation.plan import Plan
from support.simulation.swarm import swarm_of


def simulate(plan, show_log=False):
    """Returns a line about it, whether it failed, its faults, and its virtual seconds."""
    began, failure = time.process_time(), None
    with tempfile.TemporaryDirectory() as folder:
        try:
            with swarm_of(plan, Path(folder)) as swarm:
                swarm.run()
        except Exception:
            failure = traceback.format_exc()
    if show_log:
        print(*swarm.log, failure or "", sep="\n")
    outcome = f"FAILED: {failure.splitlines()[-1]:.300}" if failure else "ok"
    line = f"{plan}: {swarm.world.now:,.0f} s in {time.process_time() - began:.1f} s, {swarm.digest}, {outcome}"
    return line, bool(failure), swarm.fault_counts, swarm.world.now


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--faults", type=int, default=10_000)
    parser.add_argument("--first_seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--seed", type=int)
    parser.add_argument("--set", nargs="*", default=[], metavar="FIELD=VALUE", help="fix these fields of the plan")
    flags = parser.parse_args()
    fixed = {name: ast.literal_eval(value) for name, value in (each.split("=") for each in flags.set)}
    logger.remove()
    gc.set_threshold(100_000)
    import_the_product()
    gc.freeze()
    if flags.seed is not None:
        line, has_failed, _, _ = simulate(Plan.drawn(flags.seed, **fixed), show_log=True)
        print(line)
        return has_failed

    faults, runs, failures, seconds = Counter(), 0, 0, 0.0
    plans = (Plan.drawn(seed, **fixed) for seed in range(flags.first_seed, flags.first_seed + flags.faults))
    with multiprocessing.Pool(flags.jobs, maxtasksperchild=10) as pool:
        for line, has_failed, counts, virtual in pool.imap(simulate, plans):
            print(line, flush=True)
            faults, runs, failures, seconds = faults + counts, runs + 1, failures + has_failed, seconds + virtual
            if faults.total() >= flags.faults:
                break
    print(f"{runs} runs, {seconds / 86400:.1f} days, {faults.total():,} faults, {failures} failed: {dict(faults)}")
    return failures > 0


if __name__ == "__main__":
    if os.environ.get("PYTHONHASHSEED") != "0":  # sets of strings must have the same order in every run
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | {"PYTHONHASHSEED": "0"})
    sys.exit(main())
