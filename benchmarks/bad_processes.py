"""One bad `swarmpulse peer` beside two honest ones, as real processes on loopback, with the default checks.

python benchmarks/bad_processes.py {none,flipped,other_data} [--steps 300]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from fine_tuning import Command, answer
from measuring import LOOPBACK, check, family

CONFIG = """run_id = "bench"
report_period = 2
refresh_period = 1
[task]
sync.method = "sparse"
target_batch_size = 64
evaluation.every = 1000
optimizer.learning_rate = 0.002
"""
FAULTS = {
    "none": "",
    "flipped": """
from swarmpulse.swarm.rounds.codecs.top_k import TopK
take = TopK.take
TopK.take = lambda self, piece: (take(self, piece.neg_()), piece.neg_())[0]
""",
    "other_data": """
from swarmpulse.peers.training.objectives.sft import NextToken
loss = NextToken.loss
NextToken.loss = lambda self, model, batch, device: loss(self, model, [row[::-1] for row in batch], device)
""",
}
MAIN = "from swarmpulse.peers.cli.main import main; raise SystemExit(main())"


def share_in_checks(coordinator: Command, seconds: float) -> float:
    """Of one core, once the process that recomputes has loaded its model and used up what it had saved."""
    (checker,) = (each for each in family(coordinator.process.pid) if "recomputation" in each.cmdline()[-1])
    before = sum(checker.cpu_times()[:2])
    time.sleep(seconds)
    return (sum(checker.cpu_times()[:2]) - before) / seconds


def measure(stack: ExitStack, folder: Path, kind: str, steps: int) -> dict[str, Any]:
    """The peers that are honest begin, and the third joins them at step 20."""
    (folder / "run.toml").write_text(f"max_steps = {steps}\n{CONFIG}")
    flags = ["--config", "run.toml", "--state_dir", "run", "--host_maddrs", LOOPBACK, "--dashboard", "off"]
    coordinator = Command(stack, folder, "coordinator", *flags)
    line = [*coordinator.line_with("swarmpulse peer --", 120).split()[1:], "--client_mode", "--device", "cpu"]

    def start(name: str, fault: str) -> Command:
        (folder / name).mkdir()
        return Command(
            stack, folder / name, *line, "--state_dir", "state", "--name", name, program=["-c", fault + MAIN]
        )

    peers = [start(name, "") for name in ("one", "two")]
    wait_for_step(folder, 20)
    peers.append(start("third", FAULTS[kind]))
    wait_for_step(folder, steps * 2 // 3)
    share = share_in_checks(coordinator, steps / 20)
    check(all(each.process.wait(3600) == 0 for each in [*peers, coordinator]), "the run failed")

    status = answer(folder, "status", "--state_dir", "run")
    third = next(each for each in status["peers"] if each["name"] == "third")
    export = [
        sys.executable,
        "-m",
        "swarmpulse",
        "export",
        "--state_dir",
        "run",
        "--table",
        "steps",
        "--format",
        "jsonl",
    ]
    record = map(json.loads, subprocess.check_output(export, cwd=folder).splitlines())
    in_steps = [each["step"] for each in record if third["id"] in each["samples"]]
    return {
        "held_out_loss": status["held_out"]["loss"],
        "steps_with_the_third": in_steps[-1] - in_steps[0] + 1 if in_steps else 0,
        "flagged": [each["name"] for each in status["peers"] if "failed_checks" in each["flags"]],
        "share_in_checks": round(share, 3),
        "rejected": status["rejected"],
        "it_was_told": kind != "none" and peers[-1].line_with("has failed the coordinator's checks", 1),
    }


def wait_for_step(folder: Path, step: int) -> None:
    for _ in range(1800):
        if (answer(folder, "status", "--state_dir", "run")["step"] or 0) >= step:
            return
        time.sleep(2)
    check(False, f"step {step} was not reached")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=FAULTS)
    parser.add_argument("--steps", type=int, default=300)
    given = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as temporary, ExitStack() as opened:
        print(json.dumps(measure(opened, Path(temporary), given.kind, given.steps)))
