"""How fast chats become masked tokens, beside TRL's SFTTrainer, with SmolLM2's tokenizer and template."""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

from measuring import run_command

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH = 1024


def write_chats(path: Path, count: int) -> None:
    """Of one to four exchanges, with lengths as uneven as real ones."""
    text, rng = " ".join(" ".join(topics.values()).split()), random.Random(0)
    with path.open("w") as file:
        for _ in range(count):
            roles = ["user", "assistant"] * rng.choice([1, 1, 2, 4])
            starts = (rng.randrange(len(text) - 4000) for _ in roles)
            said = (text[start : start + 10 + min(3000, int(rng.lognormvariate(5, 1)))] for start in starts)
            print(
                json.dumps({"messages": [{"role": r, "content": s} for r, s in zip(roles, said, strict=True)]}),
                file=file,
            )


def ours(folder: Path) -> float:
    from swarmpulse.peers.coordinator.options import load_options
    from swarmpulse.peers.coordinator.startup.task_start import deal_out
    from swarmpulse.peers.training.models.blueprint import Blueprint
    from swarmpulse.swarm.protocol.blobs import BlobStore

    data = {"source": "organiser", "files": [folder / "chats.jsonl"]}
    task = {"model": {"name": MODEL}, "data": data, "sequence_length": LENGTH, "evaluation": {}}
    options = load_options({"task": task})
    assert options.task is not None
    blueprint = Blueprint(options.task.as_sparse())
    began = time.monotonic()
    deal_out(blueprint, options, BlobStore(folder / "shards"))
    return time.monotonic() - began


def trl(folder: Path, processes: int | None) -> float:
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl import SFTConfig, SFTTrainer

    model, tokenizer = AutoModelForCausalLM.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)
    wishes = {"max_length": LENGTH, "assistant_only_loss": True, "dataset_num_proc": processes}
    config = SFTConfig(str(folder), use_cpu=True, report_to="none", **wishes)
    began = time.monotonic()
    rows = Dataset.from_json(str(folder / "chats.jsonl"), cache_dir=str(folder / f"cache-{processes}"))
    SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer)
    return time.monotonic() - began


def command(folder: Path, *words: str) -> float:
    began = time.monotonic()
    run_command(folder, *words)
    return time.monotonic() - began


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chats", type=int, default=50_000)
    with tempfile.TemporaryDirectory() as temporary:
        write_chats((place := Path(temporary)) / "chats.jsonl", parser.parse_args().chats)
        seconds = {
            "init": command(place, "init", "--model", MODEL, "--data", "chats.jsonl"),
            "plan": command(place, "plan"),
            "coordinator": ours(place),
            "trl": trl(place, None),
            "trl_two_processes": trl(place, 2),
        }
    print(json.dumps({name: round(each, 2) for name, each in seconds.items()}))
