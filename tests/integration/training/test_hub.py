"""What a task can make a volunteer fetch, against a hub on loopback. The client reads its address once, at import."""

import json
import re
import shutil
import tempfile
import tomllib
from pathlib import Path

import pytest
import torch
from safetensors.torch import load, save
from transformers import AutoConfig, AutoModelForCausalLM

from support import ROOT
from support.hub import serve_hub
from support.processes import Machine

ATTEMPTS = """
import itertools, json, random, sys
from swarmpulse import ConfigError
from swarmpulse.peers.coordinator.startup.task_start import is_dealt, starting_model, task_reading
from swarmpulse.peers.training.data.files import find_splits
from swarmpulse.peers.training.models.blueprint import Blueprint
from swarmpulse.schemas.task import Task

def attempt(task):
    try:
        if task.data.source == "dataset":
            reading = task_reading(Blueprint(task), find_splits([]))
            streams = [reading.dataset.sample_for_ever(random.Random(seed)) for seed in (1, 2)]
            rows = [[text for text, _ in itertools.islice(stream, 20)] for stream in streams]
            return [*rows, is_dealt(task, reading, None), len(list(reading.pieces())), reading.held_out.documents]
        model = starting_model(task, None)[0]
        return [type(model).__module__, model.config._attn_implementation, float(next(model.parameters()).sum())]
    except ConfigError as error:
        return str(error)

print(json.dumps({name: attempt(Task.model_validate(task)) for name, task in json.loads(sys.argv[1]).items()}))
"""
SMALL = {"model_type": "gpt2", "n_layer": 1, "n_head": 1, "n_embd": 8, "vocab_size": 257}
LAYERS = {
    "vocab_size": 257,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
TEXT = LAYERS | {"num_key_value_heads": 1, "head_dim": 8}
ARCHITECTURES = {
    "bart": {"model_type": "bart", "vocab_size": 257, "d_model": 16, "decoder_layers": 1, "decoder_ffn_dim": 16},
    "bert": {"model_type": "bert", **LAYERS},
    "composite": {"model_type": "gemma3", "text_config": TEXT, "vision_config": LAYERS | {"image_size": 32}},
    "infinity": {"model_type": "mamba2", **LAYERS, "num_heads": 4, "head_dim": 8, "n_groups": 1, "chunk_size": 8},
    "per_layer": TEXT
    | {
        "model_type": "gemma3n_text",
        "vocab_size_per_layer_input": 2048,
        "hidden_size_per_layer_input": 8,
        "num_kv_shared_layers": 0,
        "activation_sparsity_pattern": [0.0],
    },
    "encoder": {"model_type": "xlm", "vocab_size": 257, "emb_dim": 16, "n_layers": 1, "n_heads": 2},
}
ROWS = "".join(json.dumps({"text": f"row {number}"}) + "\n" for number in range(400))


def saved(folder, config):
    """A repository as transformers writes one."""
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config))
    model.save_pretrained(folder / "saved")
    files = {path.name: path.read_bytes() for path in (folder / "saved").iterdir()}
    shutil.rmtree(folder / "saved")
    return files


def model_repositories(folder):
    plain = saved(folder, SMALL)
    config, weights = {"config.json": plain["config.json"]}, load(plain["model.safetensors"])
    names = sorted(weights)
    places = {name: f"parts/weights.{number % 2}.safetensors" for number, name in enumerate(names)}
    shards = {file: save({name: weights[name] for name in names if places[name] == file}) for file in places.values()}
    index = "model.safetensors.index.json"
    quantised = json.loads(plain["config.json"]) | {"quantization_config": {"quant_method": "gptq"}}
    packed = {"transformer.h.0.mlp.c_fc.weight": torch.zeros(8, 32, dtype=torch.int8)}
    partial = {name: tensor for name, tensor in weights.items() if name != "transformer.ln_f.bias"}
    return {f"org/{name}": saved(folder, config) for name, config in ARCHITECTURES.items()} | {
        "org/plain": plain,
        "org/shards": config | shards | {index: json.dumps({"weight_map": places})},
        "org/escaping": config | {index: json.dumps({"weight_map": {"a": "../../secret.safetensors"}})},
        "org/quantised": plain | {"config.json": json.dumps(quantised)},
        "org/packed": config | {"model.safetensors": save(weights | packed)},
        "org/partial": config | {"model.safetensors": save(partial)},
    }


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
        "org/split": {"train.jsonl": ROWS, "validation.jsonl": '{"text": "row 7"}\n{"text": "another"}'},
        "org/thief": {"README.md": card, "train.txt": "bait"},
    }
    repositories |= model_repositories(folder)
    tasks = {
        name[4:]: {"model": {"name": name, "tokenizer": "bytes"}, "sequence_length": 16}
        for name in [*repositories, "org/local"]
    }
    tasks["shards"]["model"]["revision"] = "refs/pr/1"
    tasks["code"]["model"]["pretrained"] = False
    for name in "rows", "split", "thief":
        tasks[name] = {"data": {"source": "dataset", "name": f"org/{name}"}, "sync": {"method": "sparse"}}
    tasks["split"]["evaluation"] = {}
    partial = tasks["partial"]["model"] | {"config": {"resid_pdrop": 0}}
    tasks["overridden"] = tasks["partial"] | {"model": partial}
    tasks["frozen"] = tasks["partial"] | {"model": partial | {"lora": {}}, "sync": {"method": "sparse"}}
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
    assert outcomes["code"][:2] == ["transformers.models.gpt2.modeling_gpt2", "sdpa"]


@pytest.mark.parametrize("name", [name for name in ARCHITECTURES if name != "encoder"])
def test_what_transformers_opens_is_loaded_and_causal(outcomes, name):
    assert outcomes[name][0].startswith("transformers.models."), outcomes[name]


def test_shards_of_any_name_load_from_a_pull_request(outcomes):
    assert outcomes["shards"] == outcomes["plain"] and isinstance(outcomes["plain"], list)


def test_weights_that_the_checkpoint_lacks_can_be_trained_but_not_frozen(outcomes):
    assert isinstance(outcomes["overridden"], list) and "lacks 1 of the model's tensors" in outcomes["frozen"]


def test_a_dataset_streams_and_peers_see_different_rows(outcomes):
    one, other, *dealt = outcomes["rows"]
    assert dealt == [True, 400, 0]
    assert all(text.startswith("row ") for text in one + other)
    assert len(set(one) & set(other)) < 10


def test_a_datasets_own_validation_split_is_what_is_held_out(outcomes):
    assert outcomes["split"][2:] == [True, 399, 2]


@pytest.mark.parametrize(
    ("name", "refusal"),
    [
        ("pickle", "a pickle could run code"),
        ("huge", "GiB of main memory"),
        ("local", "Cannot fetch org/local from the Hugging Face hub"),
        ("thief", "Cannot stream the dataset org/thief"),
        ("column", "It has: ['text']. A row needs \"body\""),
        ("quantised", "is quantised, so it cannot be trained"),
        ("packed", "weight is quantised"),
        ("partial", "lacks 1 of the model's tensors, such as transformer.ln_f.bias"),
        ("escaping", "has no safetensors weights"),
        ("encoder", "sees the tokens that it should predict"),
        ("local_data", "would be read in place of the run's dataset"),
    ],
)
def test_refusals(outcomes, name, refusal):
    assert refusal in outcomes[name]


@pytest.mark.parametrize("task", ['model.name = "org/model"', 'data = { source = "dataset", name = "org/rows" }'])
def test_after_an_outage_of_the_hub_systemd_starts_a_unit_again(machine, tmp_path, task):
    (tmp_path / "run.toml").write_text(f"[task]\n{task}\n")
    with serve_hub({}) as endpoint:
        pass  # nothing answers there now
    process = machine.coordinator("--config", "run.toml", HF_ENDPOINT=endpoint, HF_HOME=str(tmp_path / "hub"))
    assert process.wait() == 3, process.err
    for unit in (ROOT / "examples/systemd").glob("*.service"):
        assert "3" not in re.search("RestartPreventExitStatus=(.*)", unit.read_text())[1].split()


FETCHES = """
import os, sys
from swarmpulse import ConfigError
from swarmpulse.peers.training.models import hub
for name in sys.argv[1:]:
    try:
        print(hub.fetch_weights(name, None)[0].name)
    except ConfigError as error:
        print(error.exit_code, error)
"""


@pytest.mark.parametrize("scheme", ["http", "socks"])
def test_a_proxy_that_fails_is_named_and_a_cached_model_still_loads(machine, tmp_path, scheme):
    files = {"config.json": "{}", "model.safetensors": "weights"}
    with serve_hub({"org/cached": files}) as endpoint:
        settings = {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path / "hub"), "NO_PROXY": "", "no_proxy": ""}
        assert machine.python("-c", FETCHES, "org/cached", **settings | {"no_proxy": "*"}).wait() == 0
    proxy = endpoint.replace("http://", f"{scheme}://ada:secret@")  # nothing answers there now
    fetches = machine.python("-c", FETCHES, "org/cached", "org/other", **settings, ALL_PROXY=proxy)
    assert fetches.wait() == 0
    cached, other = fetches.out.splitlines()
    assert cached == "model.safetensors" and other.startswith("3 ") and "ALL_PROXY" in other and "secret" not in other


def test_init_starts_from_a_folder_that_names_its_origin_and_estimates_while_the_hub_is_down(machine, tmp_path):
    (tmp_path / "tuned").mkdir()
    (tmp_path / "tuned/config.json").write_text("{}")
    with serve_hub({}) as endpoint:
        settings = {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path / "hub")}
    refused = machine.swarmpulse("init", "--model", "tuned", **settings)
    assert refused.wait() == 2 and "--model OWNER/NAME --init_from tuned" in refused.err
    (tmp_path / "tuned/README.md").write_text("---\nbase_model:\n- org/base\n---\n")
    for config, flags in {"a.toml": ["./tuned"], "b.toml": ["org/base", "--init_from", "tuned"]}.items():
        written = machine.swarmpulse("init", "--config", config, "--model", *flags, **settings)
        assert written.wait() == 0 and "The lengths are estimates" in written.err
        settings_in = tomllib.loads((tmp_path / config).read_text())
        assert (settings_in["init_from"], settings_in["task"]["model"]["name"]) == ("tuned", "org/base")
