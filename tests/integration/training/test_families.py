"""Each family's published model is the one that was trained, in this transformers.

`make test-floors` has the newer environment train and publish, and opens the folders with transformers 4.57.
"""

import json
import os
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from support import ROOT
from support.families import ANSWER, FAMILIES, FROM_SCRATCH, QUESTION

pytestmark = [pytest.mark.slow, pytest.mark.floors, pytest.mark.timeout(900)]


def check_logits(folder, name):
    """Rounding to bfloat16 moves them by a few hundredths of what another rope_theta does."""
    model = AutoModelForCausalLM.from_pretrained(folder / "published" / name, dtype=torch.float32)
    stored = json.loads((folder / "published" / name / "config.json").read_text())
    is_rounded = "bfloat16" in (stored.get("dtype"), stored.get("torch_dtype"))
    trained = torch.load(folder / f"trained/{name}.pt")
    error = (model(torch.arange(100)[None]).logits - trained).abs().mean() / trained.std()
    assert error < (0.02 if is_rounded else 1e-4), name
    assert is_rounded == (name in FAMILIES), name
    return model


def check_chat(folder, name, model):
    """It has learnt all that follows its prompt, and stops at the token that ends that."""
    tokenizer = AutoTokenizer.from_pretrained(folder / "published" / name)
    prompt = tokenizer.apply_chat_template(QUESTION, tokenize=False, add_generation_prompt=True)
    whole = tokenizer.apply_chat_template([*QUESTION, ANSWER], tokenize=False).rstrip()
    prompt, whole = (torch.tensor([tokenizer.encode(each, add_special_tokens=False)]) for each in (prompt, whole))
    labels = whole.masked_fill(torch.arange(whole.shape[1]) < prompt.shape[1], -100)
    assert model(whole, labels=labels).loss < 3, name  # from about 6
    end = int(whole[0, -1])
    written = model.generate(prompt, max_new_tokens=5, do_sample=False, sequence_bias=[[[end], 1e4]])
    assert written[0, prompt.shape[1] :].tolist() == [end], name


def test_published_models_give_the_logits_that_were_trained_and_answer_and_stop(tmp_path):
    python = os.environ.get("PUBLISHING_PYTHON", sys.executable)
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests"), "XDG_STATE_HOME": str(tmp_path)}
    subprocess.run([python, "-m", "support.families"], cwd=tmp_path, env=environment, check=True, timeout=800)
    for name in FAMILIES:
        check_chat(tmp_path, name, check_logits(tmp_path, name))
    for name in "faint", *FROM_SCRATCH:
        check_logits(tmp_path, name)
    assert "token_type_ids" not in AutoTokenizer.from_pretrained(tmp_path / "published/gpt")("a")
    for file in "config.json", "generation_config.json", "tokenizer.json", "tokenizer.model":
        ours, theirs = (tmp_path / each / "untemplated" / file for each in ("published", "base"))
        assert ours.read_bytes() == theirs.read_bytes()
