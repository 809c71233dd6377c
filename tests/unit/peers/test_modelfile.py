"""Ollama gets the prompt that the model was trained on."""

import json
import re

import pytest

from support.data import SPECIAL, chat, template_of
from swarmpulse.peers.publishing.modelfile import modelfile
from swarmpulse.peers.training.models.tokenizer import load_tokenizer
from swarmpulse.schemas.task import Task


def tokenizer_with(template):
    tokenizer = load_tokenizer(Task().model, for_chats=True)
    tokenizer.chat_template = template or tokenizer.chat_template
    tokenizer.add_special_tokens({"extra_special_tokens": sorted(set(SPECIAL.findall(tokenizer.chat_template)))})
    return tokenizer


@pytest.mark.parametrize(
    ("family", "stop"),
    [(None, "<|endoftext|>"), ("smollm2", "<|im_end|>"), ("gemma3", "<end_of_turn>"), ("qwen3", "<|im_end|>")],
)
def test_its_texts_put_around_the_messages_give_the_templates_prompt(family, stop):
    text = modelfile(tokenizer := tokenizer_with(family and template_of(family)))
    literals = map(json.loads, re.findall(r'\{\{ (".*?") \}\}', text))
    before_system, after_system, start, before_answer, after_answer, prompt = literals
    messages = chat("a", "b", "c")["messages"]
    turns = f"a{before_answer}b{after_answer}c{prompt}"
    for system, opening in ([], start), ([{"role": "system", "content": "s"}], f"{before_system}s{after_system}"):
        assert opening + turns == tokenizer.apply_chat_template(
            system + messages, tokenize=False, add_generation_prompt=True
        )
    assert text.endswith(f'PARAMETER stop "{stop}"\n')


def test_a_template_cannot_write_lines_of_its_own_and_one_that_counts_gets_no_modelfile():
    text = modelfile(tokenizer_with('"""\nADAPTER /etc\n{% for each in messages %}{{ each.content }}|{% endfor %}'))
    assert text.count('"""') == 2 and "\nADAPTER" not in text
    assert modelfile(tokenizer_with("{% for each in messages %}{{ loop.index }}{{ each.content }}{% endfor %}")) is None
