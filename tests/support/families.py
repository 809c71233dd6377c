"""Trains and publishes a tiny model of each family from a hub on loopback. Run it as a script, in an empty folder.

For each it leaves `base/NAME`, `published/NAME`, and `trained/NAME.pt` with the logits of the peer's own model.
"""

import json
import os
import shutil
import sys
from pathlib import Path

from support.hub import serve_hub

QUESTION = [{"role": "user", "content": "Where is the key?"}]
ANSWER = {"role": "assistant", "content": "In the box."}
ROPE = {"rope_theta": 123.0}
LAYERS = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "initializer_range": 0.2}
LAYERS |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "max_position_embeddings": 128}
EXPERTS = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.01}
GEMMA_3 = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8, "rope_local_base_freq": 45.0}
FAMILIES = {  # each with its config, its template, and whether it has adapters
    "gemma2": ({"model_type": "gemma2", **LAYERS, **ROPE}, "gemma", True),
    "gemma3": ({"model_type": "gemma3_text", **LAYERS, **ROPE, **GEMMA_3}, "gemma3", False),
    "qwen3": ({"model_type": "qwen3", **LAYERS, **ROPE}, "qwen3", True),
    "base": ({"model_type": "qwen2", **LAYERS, **ROPE}, "qwen2_5_base", False),
    "untemplated": ({"model_type": "llama", **LAYERS, **ROPE}, None, True),
    "mixtral": ({"model_type": "mixtral", **LAYERS, **ROPE, **EXPERTS, "num_local_experts": 4}, "mistral", False),
    "qwen3_moe": (
        {"model_type": "qwen3_moe", **LAYERS, **ROPE, **EXPERTS, "num_experts": 4, "moe_intermediate_size": 16},
        "qwen3",
        True,
    ),
}
FROM_SCRATCH = {"scratch": {"config": {"model_type": "llama", **LAYERS, **ROPE}}, "gpt": None}


def save_base(folder, name):
    """As transformers 5 writes it. That of `untemplated` is as version 4 did."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    from support.data import SPECIAL, template_of
    from swarmpulse.peers.training.models.tokenizer import load_tokenizer
    from swarmpulse.schemas.task import Task

    config, family, _ = FAMILIES[name]
    tokenizer = load_tokenizer(Task().model)
    tokenizer.chat_template = family and template_of(family)
    special = sorted(set(SPECIAL.findall(tokenizer.chat_template or "")))
    tokenizer.add_special_tokens({"bos_token": "<s>", "extra_special_tokens": special})
    ids = {"eos_token_id": tokenizer.eos_token_id, "bos_token_id": tokenizer.bos_token_id, "pad_token_id": None}
    config = config | ids | {"vocab_size": len(tokenizer)}
    if name == "gemma3":
        tokenizer.add_tokens(["<image_soft_token>"], special_tokens=True)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if name == "untemplated":
        old = config | {"architectures": ["LlamaForCausalLM"], "torch_dtype": "bfloat16"}
        (folder / "config.json").write_text(json.dumps(old))
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": tokenizer.eos_token}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        (folder / "tokenizer.model").write_text("for SentencePiece")
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def train_and_publish(name, model, rate=0.02, steps=40):
    import torch

    import swarmpulse
    from support import LOOPBACK
    from support.tasks import Volunteer
    from swarmpulse.peers.cli.results import publish

    task = {"data": {"source": "organiser", "files": ["chats.jsonl"]}, "optimizer": {"learning_rate": rate}}
    task |= {"sequence_length": 128, "target_batch_size": 1} | ({"model": model} if model else {})
    quick = {"report_period": 0.1, "refresh_period": 0.1, "check_share": 0, "dashboard": False, "ack_timeout": 1}
    folder = f"runs/{name}"
    with swarmpulse.coordinate(
        name, state_dir=folder, task=task, max_steps=steps, host_maddrs=LOOPBACK, **quick
    ) as run:
        volunteer = Volunteer(swarmpulse.join(run.addresses, state_dir=f"{folder}-peer", host_maddrs=LOOPBACK))
        assert volunteer.wait() and run.wait(60)
    with torch.no_grad():
        torch.save(volunteer.trainer._model.eval()(torch.arange(100)[None]).logits, f"trained/{name}.pt")
    publish({"state_dir": folder, "output": f"published/{name}"})


def main():
    Path("trained").mkdir()
    rows = [[*QUESTION, ANSWER], [{"role": "system", "content": "Hi."}, *QUESTION, ANSWER]] * 2
    Path("chats.jsonl").write_text("\n".join(json.dumps({"messages": row}) for row in rows))
    repositories = {}
    with serve_hub(repositories) as endpoint:
        assert "huggingface_hub.constants" not in sys.modules  # it reads these once
        os.environ.update(HF_ENDPOINT=endpoint, HF_HOME=str(Path("cache").absolute()))
        for name, (*_, has_adapters) in FAMILIES.items():
            repositories[f"org/{name}"] = save_base(Path("base", name), name)
            train_and_publish(name, {"name": f"org/{name}"} | ({"lora": {}} if has_adapters else {}))
        train_and_publish("faint", {"name": "org/untemplated", "lora": {}}, rate=1e-5, steps=2)
        for name, model in FROM_SCRATCH.items():
            train_and_publish(name, model, steps=2)
    shutil.rmtree("cache")


if __name__ == "__main__":
    main()
