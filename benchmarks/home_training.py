"""distilgpt2 on two `swarmpulse peer` processes behind home links, by sparse rounds, all-reduce and PowerSGD.

python benchmarks/home_training.py [METHOD...] [--minutes 10] [--batch 64] [--tiny]

The sparse peers accept no connections. The others cannot work that way, so they get open ports, and a timeout that is
long enough for their rounds. Each peer has one thread. Choose --batch so that a step takes about 30 s.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import mean
from typing import Any

from home_network import Host, home_network
from measuring import anonymous_bytes, check, family, wait_until

from swarmpulse.peers.coordinator.store.run_store import RunStore

LENGTH, MICRO_BATCH = 128, 4
MID_STEP = 10  # seconds after a step is seen, when no transfer is under way
MODEL, PARAMETERS = "distilbert/distilgpt2", 81_912_576
TASKS = {
    "sparse": 'sync.method = "sparse"',
    "allreduce": 'sync.method = "allreduce"\ncompression = "float16"\ntiming.averaging_timeout = 600',
    "powersgd": 'sync.method = "allreduce"\ntiming.averaging_timeout = 600\ntiming.average_state_every = 1000',
}
# `swarmpulse peer`, but its optimizer gets the keyword that an engineer would pass.
WITH_POWERSGD = """
import functools, sys, swarmpulse, swarmpulse.swarm.dht
from hivemind.optim.power_sgd_averager import PowerSGDGradientAverager
from swarmpulse.peers.cli.main import main
factory = functools.partial(PowerSGDGradientAverager, averager_rank=32)
swarmpulse.Peer.optimizer = functools.partialmethod(swarmpulse.Peer.optimizer, grad_averager_factory=factory)
sys.exit(main(sys.argv[1:]))
"""


class Run(ExitStack):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder

    def start(self, host: Host, name: str, *arguments: object) -> subprocess.Popen[bytes]:
        log = self.enter_context((self.folder / f"{name}.log").open("wb"))
        flags = ["--state_dir", self.folder / name, "--host_maddrs", f"/ip4/{host.ip}/tcp/4001"]
        environment = os.environ | {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}  # the namespaces reach no hub
        process = subprocess.Popen(
            host.command(sys.executable, *arguments, *flags), stdout=log, stderr=log, env=environment
        )
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def address(self) -> str | None:
        lines = (self.folder / "run.log").read_text().splitlines()
        return next((line.split()[3] for line in lines if line.startswith("swarmpulse peer ")), None)


def measure(method: str, minutes: float, batch: int, tiny: bool) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder, home_network(2) as (server, *homes), Run(Path(folder)) as run:
        config = run.folder / "run.toml"
        model = "" if tiny else f'model.name = "{MODEL}"'
        task = f"sequence_length = {LENGTH}\ntarget_batch_size = {batch}\noptimizer.learning_rate = 2e-4\n{model}"
        config.write_text(f'run_id = "bench"\ndashboard = "off"\n[task]\n{task}\n{TASKS[method]}')
        run.start(server, "run", "-m", "swarmpulse", "coordinator", "--config", config)
        wait_until(run.address, 300, "the coordinator did not start")
        store = run.enter_context(closing(RunStore(run.folder / "run", None)))

        program = ["-c", WITH_POWERSGD] if method == "powersgd" else ["-m", "swarmpulse"]
        flags = ["--initial_peers", run.address(), "--batch_size", MICRO_BATCH, "--device", "cpu", "--train_on_battery"]
        flags += ["--client_mode"] * (method == "sparse")
        launched = time.monotonic()
        peers = [run.start(home, f"peer{n}", *program, "peer", *flags) for n, home in enumerate(homes)]
        first_work = None
        steps: dict[int, dict[str, Any]] = {}
        memory = []
        while time.monotonic() - launched < 60 * minutes:
            check(all(peer.poll() is None for peer in peers), (run.folder / "peer0.log").read_text()[-2000:])
            status = store.status()
            if first_work is None and status.samples_total:
                first_work = time.monotonic() - launched
            if status.step and status.step not in steps:
                steps[status.step] = {"at": time.monotonic(), "loss": status.loss}
            if status.step and time.monotonic() - steps[status.step]["at"] >= MID_STEP:
                steps[status.step].setdefault("wire", homes[0].wire_bytes())
            if first_work is not None:
                memory.append(sum(map(anonymous_bytes, family(peers[0].pid))))
            time.sleep(1)
        return figures(method, store.status(), batch, steps) | {
            "first_work_seconds": first_work,
            "memory_gb_with_activations": max(memory, default=0) / 1e9,
        }


def figures(method: str, status: Any, batch: int, steps: dict[int, dict[str, Any]]) -> dict[str, Any]:
    if method == "sparse":
        accepted = sum(peer.samples_accepted for peer in status.peers)
    else:  # a failed round's step is one peer's alone
        accepted = batch * min((peer.step or 0) - (peer.failed_rounds or 0) for peer in status.peers)
    found = {
        "steps": status.step,
        "accepted_tokens": accepted * LENGTH,
        "computed_tokens": status.tokens_total,
        "busy_share": mean(peer.busy_share or 0 for peer in status.peers),
        "losses": [round(each["loss"], 3) for each in steps.values() if each["loss"]],
    }
    steps = {step: each for step, each in steps.items() if "wire" in each}
    if len(steps) > 1:
        count, first, last = max(steps) - min(steps), steps[min(steps)], steps[max(steps)]
        found["step_seconds"] = (last["at"] - first["at"]) / count
        for name, before, after in zip(("up", "down"), first["wire"], last["wire"], strict=True):
            found[f"{name}_bytes_a_parameter"] = (after - before) / count / PARAMETERS
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("methods", nargs="*", metavar="METHOD", default=list(TASKS), help=", ".join(TASKS))
    parser.add_argument("--minutes", type=float, default=10, help="for each method, from the peers' launch")
    parser.add_argument("--batch", type=int, default=64, help="sequences a step")
    parser.add_argument("--tiny", action="store_true", help="only check that it works; the figures mean nothing")
    args = parser.parse_args()
    check(os.geteuid() == 0, "it makes network namespaces, so run it as root")
    if not args.tiny:
        from huggingface_hub import snapshot_download

        snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])
    for name in args.methods:
        print(json.dumps({"method": name} | measure(name, args.minutes, args.batch, args.tiny)), flush=True)
