"""Three slow volunteers and steps of minutes, on default settings: how much of their work goes into the model?

    python benchmarks/slow_steps.py [SAMPLES_IN_A_STEP [STEPS]]

It runs in a network namespace of its own, so that the coordinator needs no flag but its config. That takes root.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

CONFIG = """
run_id = "slow"
max_steps = {steps}

[task]
target_batch_size = {batch}
data = {{ source = "builtin" }}
"""
SLOW = ["--batch_size", "1", "--duty_cycle", "0.02"]
SWARMPULSE = [sys.executable, "-m", "swarmpulse"]
INSIDE = "SLOW_STEPS_NAMESPACE"
LONGEST_STEP = 3600


def start(stack: ExitStack, log: Path, *arguments: str) -> subprocess.Popen:
    file = stack.enter_context(log.open("w"))
    process = stack.enter_context(subprocess.Popen([*SWARMPULSE, *arguments], stdout=file, stderr=file))
    stack.callback(process.terminate)
    return process


def join_line(log: Path) -> str:
    for _ in range(600):
        if found := re.search("^swarmpulse peer .*$", log.read_text(), re.MULTILINE):
            return found[0]
        time.sleep(0.5)
    raise SystemExit(log.read_text())


def measure(folder: Path, batch: int, steps: int) -> None:
    os.environ |= {"XDG_STATE_HOME": str(folder), "OMP_NUM_THREADS": "1"}
    (folder / "run.toml").write_text(CONFIG.format(batch=batch, steps=steps))
    with ExitStack() as stack:
        coordinator = start(stack, folder / "coordinator.log", "coordinator", "--config", str(folder / "run.toml"))
        pasted = shlex.split(join_line(folder / "coordinator.log"))[1:]
        began = time.monotonic()
        peers = [start(stack, folder / f"peer-{number}.log", *pasted, *SLOW) for number in range(3)]
        stranger = start(stack, folder / "stranger.log", *(word.partition("/key/")[0] for word in pasted))
        codes = [each.wait(steps * LONGEST_STEP) for each in (stranger, *peers, coordinator)]
    status = json.loads(subprocess.check_output([*SWARMPULSE, "status", "--json"]))
    computed, accepted = status["samples_total"], status["samples_accepted"]
    print(f"{status['model_step']} steps in {(time.monotonic() - began) / 60:.1f} minutes")
    print(f"{accepted:,} of {computed:,} samples ({accepted / computed:.2%}) are in the model")
    print(f"pending: {status['samples_pending']}; dropped: {status['samples_dropped']}")
    print(f"exit codes of the stranger, the peers and the coordinator: {codes}")


if __name__ == "__main__":
    if INSIDE not in os.environ:
        os.environ[INSIDE] = "1"
        script = f"ip link set lo up && exec {shlex.join([sys.executable, *sys.argv])}"
        os.execvp("unshare", ["unshare", "--net", "sh", "-c", script])
    batch = int(sys.argv[1]) if len(sys.argv) > 1 else 1800
    steps = int(sys.argv[2]) if len(sys.argv) > 2 else 2
    with tempfile.TemporaryDirectory() as temporary:
        measure(Path(temporary), batch, steps)
