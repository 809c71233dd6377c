"""What fine-tuning takes, beside what `swarmpulse plan` foretells, with the commands as users run them."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import psutil
from measuring import LOOPBACK, check, family, megabytes, run_command, wait_until

CHATS = Path(__file__).absolute().parents[1] / "examples/chats"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SPARSE = 'sync.method = "sparse"\ntarget_batch_size = 4\n'
TASKS = {
    "tiny": "",
    "chats": f'model = {{ name = "{SMOL}", lora = {{}} }}\nsequence_length = 512\nevaluation = {{}}\n'
    f'data = {{ source = "organiser", files = ["{CHATS}"] }}\n',
    "text": f'model = {{ name = "{SMOL}", lora = {{}} }}\nsequence_length = 512\n',
    "whole": 'model.name = "distilbert/distilgpt2"\n',
    "large": 'model = { name = "bench/large", tokenizer = "bytes", lora = {} }\nsequence_length = 512\n',
}
STEPS = {"tiny": 1000, "chats": 60, "text": 20, "whole": 20, "large": 1}
LARGE = {"vocab_size": 49152, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 24}


class Command:
    """A process of swarmpulse's, and the most memory that it and its helpers have held."""

    def __init__(
        self, stack: ExitStack, folder: Path, *words: str, program: Sequence[str] = ("-m", "swarmpulse")
    ) -> None:
        self.peak = 0.0
        self._log = folder / f"{words[0]}.log"
        with self._log.open("w") as log:
            self.process = subprocess.Popen([sys.executable, *program, *words], cwd=folder, stdout=log, stderr=log)
        stack.callback(self.process.wait)
        stack.callback(self.process.terminate)
        threading.Thread(target=self._watch, daemon=True).start()

    def line_with(self, text: str, timeout: float) -> str:
        wait_until(lambda: self.process.poll() is not None or text in self._log.read_text(), timeout, f"no {text}")
        check(text in (log := self._log.read_text()), log[-2000:])
        return next(line for line in log.splitlines() if text in line)

    def _watch(self) -> None:
        while self.process.poll() is None:
            with suppress(psutil.Error):
                self.peak = max(self.peak, 1e6 * megabytes(family(self.process.pid)))
            time.sleep(0.25)


def start_run(stack: ExitStack, folder: Path, task: str, settings: str = "max_steps = 4\n") -> Command:
    (folder / "run.toml").write_text(f'run_id = "bench"\n{settings}[task]\n{SPARSE}{task}')
    return start_coordinator(stack, folder)


def start_coordinator(stack: ExitStack, folder: Path) -> Command:
    flags = ["--config", "run.toml", "--state_dir", "run", "--host_maddrs", LOOPBACK, "--dashboard", "off"]
    return Command(stack, folder, "coordinator", *flags)


def start_peer(stack: ExitStack, folder: Path, coordinator: Command, *flags: str) -> Command:
    line = coordinator.line_with("swarmpulse peer --", 7200).split()[1:]
    return Command(stack, folder, *line, "--state_dir", "peer", "--client_mode", "--device", "cpu", *flags)


def answer(folder: Path, *words: str) -> Any:
    return json.loads(run_command(folder, *words, "--json"))


def size_of(folder: Path) -> int:
    return sum(path.lstat().st_size for path in folder.rglob("*"))


def cache_large_model(folder: Path) -> None:
    """Random weights in the shape of SmolLM2-1.7B, as if they had come from the hub."""
    repository = folder / "hub/models--bench--large"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(commit := "a" * 40)
    config = f"transformers.LlamaConfig(**{LARGE}, tie_word_embeddings=True)"
    model = f"transformers.AutoModelForCausalLM.from_config({config}, dtype='bfloat16')"
    subprocess.check_call(
        [sys.executable, "-c", f"import transformers; {model}.save_pretrained('{repository}/snapshots/{commit}')"]
    )
    os.environ |= {"HF_HUB_CACHE": str(folder / "hub"), "HF_HUB_OFFLINE": "1"}


def estimates(stack: ExitStack, folder: Path, kind: str, steps: int) -> dict[str, Any]:
    """Each is what was foretold, and what was measured."""
    if kind == "large":
        cache_large_model(folder)
    checks = "check_share = 0\n" * (kind == "large")  # a second copy of it would not fit beside the peer's
    coordinator = start_run(stack, folder, TASKS[kind], f"max_steps = {steps}\n{checks}")
    peer = start_peer(stack, folder, coordinator)
    check(peer.process.wait(3600) == coordinator.process.wait(600) == 0, "the run failed")
    plan = answer(folder, "plan")
    status = answer(folder, "status", "--state_dir", "run")
    (row,) = status["peers"]
    measured = {
        "memory_bytes": peer.peak,
        "coordinator_memory_bytes": coordinator.peak,
        "upload_bytes_per_step": row["bytes_sent"] / status["step"],
        "download_bytes_per_step": row["bytes_received"] / status["step"],
        "disk_bytes": plan["download_bytes"] + 2 * size_of(folder / "peer"),  # while it saves anew
    }
    told = {
        "peer_told": peer.line_with("This run takes", 1),
        "gpu": [plan["gpu_memory_bytes"], plan["least_gpu_memory_bytes"]],
    }
    return {name: [plan[name], round(value)] for name, value in measured.items()} | told


def much_data(stack: ExitStack, folder: Path, source: str, gigabytes: float) -> dict[str, Any]:
    """JSON Lines of English, for a tiny model with distilgpt2's tokenizer."""
    from pydoc_data.topics import topics

    text, rng = " ".join(" ".join(topics.values()).split()), random.Random(0)
    with (folder / "data.jsonl").open("w") as file:
        for _ in range(round(gigabytes * 1e9 / 2020)):
            print(json.dumps({"text": text[(start := rng.randrange(len(text) - 2000)) : start + 2000]}), file=file)
    model = (
        'model = { tokenizer = "distilbert/distilgpt2", config = { model_type = "gpt2", n_layer = 1, n_embd = 12 } }\n'
    )
    data = 'data.files = ["data.jsonl"]\nevaluation.samples = 8\n' * (source == "organiser")
    began = time.monotonic()
    coordinator = start_run(stack, folder, f'{model}{data}data.source = "{source}"\n')
    coordinator.line_with("swarmpulse peer --", 7200)
    reading = coordinator.peak
    peer = start_peer(stack, folder, coordinator, *["--data", "data.jsonl"] * (source == "files"))
    peer.line_with("Training", 7200)
    seconds = time.monotonic() - began
    check(peer.process.wait(600) == coordinator.process.wait(600) == 0, "the run failed")
    figures = {"seconds_to_train": seconds, "peer_memory": peer.peak, "coordinator_memory_reading": reading}
    return figures | {
        "coordinator_disk": size_of(folder / "run"),
        "peer_received": answer(folder, "status", "--state_dir", "run")["peers"][0]["bytes_received"],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=[*TASKS, "organiser", "files"], help="a task, or a source of much data")
    parser.add_argument("--gigabytes", type=float, default=5)
    parser.add_argument("--steps", type=int, help=f"by default {STEPS}")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary, ExitStack() as opened:
        if given.kind in TASKS:
            print(json.dumps(estimates(opened, Path(temporary), given.kind, given.steps or STEPS[given.kind])))
        else:
            print(json.dumps(much_data(opened, Path(temporary), given.kind, given.gigabytes)))
