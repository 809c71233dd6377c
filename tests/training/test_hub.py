"""What a task can make a volunteer fetch, against a hub on loopback. The client reads its address once, at import."""

import json
import tempfile
from pathlib import Path

import pytest
from hub import serve_hub

from support import Machine

ATTEMPTS = """
import itertools, json, random, sys
from swarmpulse import ConfigError
from swarmpulse.peers.training.architecture import load_config, load_tokenizer
from swarmpulse.peers.training.corpus import documents
from swarmpulse.peers.training.model import initial_model
from swarmpulse.schemas.task import Task

def attempt(task):
    try:
        if task.data.source == "dataset":
            streams = [documents(task, [], random.Random(seed)) for seed in (1, 2)]
            return [[text for text, _ in itertools.islice(stream, 20)] for stream in streams]
        model = initial_model(task, load_config(task, load_tokenizer(task.model)))
        return [type(model).__module__, model.config._attn_implementation]
    except ConfigError as error:
        return str(error)

print(json.dumps({name: attempt(Task.model_validate(task)) for name, task in json.loads(sys.argv[1]).items()}))
"""
SMALL = {"model_type": "gpt2", "n_layer": 1, "n_head": 1, "n_embd": 8, "vocab_size": 257}
ROWS = "".join(json.dumps({"text": f"row {number}"}) + "\n" for number in range(400))


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    (folder / "secret.txt").write_text("a local secret")
    (folder / "org/local").mkdir(parents=True)
    (folder / "org/local/config.json").write_text(json.dumps(SMALL))
    card = f"---\nconfigs:\n- config_name: default\n  data_files: {folder}/secret.txt\n---\n"
    hostile = {"auto_map": {"AutoModelForCausalLM": "evil.Model"}, "_attn_implementation_internal": "org/kernel"}
    repositories = {
        "org/code": {"config.json": json.dumps(SMALL | hostile), "evil.py": "raise SystemExit(66)"},
        "org/pickle": {"config.json": json.dumps(SMALL), "pytorch_model.bin": "cos\nabort\n)R."},
        "org/huge": {"config.json": json.dumps(SMALL | {"n_embd": 2**20})},
        "org/rows": {"train.jsonl": ROWS},
        "org/thief": {"README.md": card, "train.txt": "bait"},
    }
    tasks = {
        name: {"model": {"name": f"org/{name}", "tokenizer": "bytes"}} for name in ("code", "pickle", "huge", "local")
    }
    tasks["code"]["model"]["pretrained"] = False
    for name in "rows", "thief":
        tasks[name] = {"data": {"source": "dataset", "name": f"org/{name}"}}
    tasks["column"] = {"data": tasks["rows"]["data"] | {"text_field": "body"}}
    tasks["local_data"] = {"data": {"source": "dataset", "name": "org/local"}}
    with serve_hub(repositories) as endpoint, tempfile.TemporaryDirectory() as temporary:
        machine = Machine(folder, Path(temporary))
        process = machine.python("-c", ATTEMPTS, json.dumps(tasks), HF_ENDPOINT=endpoint, HF_HOME=str(folder / "cache"))
        try:
            assert process.wait() == 0
        finally:
            machine.close()
    return process.result


def test_a_hub_config_cannot_bring_code(outcomes):
    assert outcomes["code"] == ["transformers.models.gpt2.modeling_gpt2", "sdpa"]


def test_a_dataset_streams_and_peers_see_different_rows(outcomes):
    one, other = outcomes["rows"]
    assert all(text.startswith("row ") for text in one + other)
    assert len(set(one) & set(other)) < 10


@pytest.mark.parametrize(
    ("name", "refusal"),
    [
        ("pickle", "a pickle could run code"),
        ("huge", "GiB of main memory"),
        ("local", "Cannot fetch org/local from the Hugging Face hub"),
        ("thief", "Cannot stream the dataset org/thief"),
        ("column", "has no column body. It has: ['text']"),
        ("local_data", "would be read in place of the run's dataset"),
    ],
)
def test_refusals(outcomes, name, refusal):
    assert refusal in outcomes[name]
