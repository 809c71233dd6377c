"""docs/fine-tuning.md, command by command, with the real model."""

import json
import re
import shlex
import shutil

import pytest
from transformers import AutoTokenizer, GenerationConfig

from support import LOOPBACK, ROOT
from swarmpulse.peers.coordinator.options import load_options
from swarmpulse.peers.coordinator.startup.task_start import starting_model
from swarmpulse.peers.training.models import hub
from swarmpulse.schemas.task import LoraChoice

GUIDE = (ROOT / "docs/fine-tuning.md").read_text()
BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_a_folder_of_chats_becomes_a_published_model_that_answers_them(machine, tmp_path):
    shutil.copytree(ROOT / "examples/chats", tmp_path / "examples/chats")
    lines = [line for block in re.findall(r"```sh\n(.*?)```", GUIDE, re.DOTALL) for line in block.splitlines()]
    init, plan, start, publish, runs, remove = (
        shlex.split(line)[1:] for line in lines if line.startswith("swarmpulse")
    )
    shutil.copy(ROOT / "examples/questions.json", tmp_path / "examples")
    machine.run(*init)
    assert "assistant\n    \u27e6The dinghies are on the north slipway.<|im_end|>\u27e7" in machine.run(*plan)

    coordinator = machine.swarmpulse(*start, "--host_maddrs", LOOPBACK, "--dashboard", "off")
    line = [*coordinator.join_arguments(), "--host_maddrs", LOOPBACK, "--client_mode", "--train_on_battery"]
    peers = [machine.swarmpulse(*line, "--name", name) for name in ("left", "right")]
    assert [each.wait(1500) for each in (*peers, coordinator)] == [0, 0, 0]
    assert "Training 2,442,240 parameters" in peers[0].err and "snapshot" not in peers[0].err
    losses = list(map(float, re.findall(r"Held-out loss at step \d+: ([\d.]+)", coordinator.err)))
    assert losses[0] > 2 and losses[-1] < 0.5

    machine.run(*publish)
    asking = machine.python("-c", re.search(r"```python\n(.*?)```", GUIDE, re.DOTALL)[1])
    assert asking.wait() == 0 and asking.out.count("right:") >= 11, asking.out
    snapshot = hub.fetch(BASE, None, "config.json")
    for name in "generation_config.json", "tokenizer.json", "tokenizer_config.json", "merges.txt":
        assert (tmp_path / "club-model" / name).read_bytes() == (snapshot / name).read_bytes()
    base = AutoTokenizer.from_pretrained(BASE)
    kept = list(tmp_path.glob("state/**/checkpoints/**/chat_template.jinja"))
    assert len(kept) >= 4
    for folder in tmp_path / "club-model", *(each.parent for each in kept):
        ours = AutoTokenizer.from_pretrained(folder)
        assert (ours.chat_template, ours.special_tokens_map) == (base.chat_template, base.special_tokens_map)
        assert (
            GenerationConfig.from_pretrained(folder).pad_token_id == GenerationConfig.from_pretrained(BASE).pad_token_id
        )
    card = (tmp_path / "club-model/README.md").read_text()
    assert all(text in card for text in (f"base_model: {BASE}", "| left |", "| right |", f"| 0 | {losses[0]:.4f} |"))

    task = load_options({"config": tmp_path / "run.toml"}).task
    adapters, _, continued = starting_model(task, tmp_path / "club-model")
    assert not continued.own_weights and all(each.any() for each in adapters.parameters())
    other = task.model.model_copy(update={"lora": LoraChoice(target_modules=["q_proj"])})
    assert starting_model(task.model_copy(update={"model": other}), tmp_path / "club-model")[2].own_weights

    assert "best held-out loss" in machine.run(*runs)
    machine.run(*remove)
    assert [each["name"] for each in json.loads(machine.run("runs", "--json"))] == ["peer-1", "peer-2"]
    assert (machine.survivors(), machine.litter()) == ([], [])
