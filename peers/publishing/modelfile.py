"""Ollama's Modelfile. Ollama runs no Jinja and would guess a template, so the model's own is rewritten for Go."""

import json

from transformers import PreTrainedTokenizerFast

from swarmpulse.peers.training.models.chat_template import (
    ASSISTANT,
    PROBE_ANSWER,
    PROBE_QUESTION,
    PROBE_SYSTEM,
    SYSTEM,
    USER,
    ChatTemplate,
)
from swarmpulse.peers.training.models.tokenizer import opening_tokens

MODELFILE = "Modelfile"

_MODELFILE = '''FROM .
TEMPLATE """{{ if .System }}%s{{ .System }}%s{{ else }}%s{{ end }}
{{- range .Messages }}
{{- if eq .Role "user" }}{{ .Content }}{{ else if eq .Role "assistant" }}%s{{ .Content }}%s{{ end }}
{{- end }}%s"""
'''


def modelfile(tokenizer: PreTrainedTokenizerFast) -> str | None:
    """A Modelfile for chats without tools. None if the template does more than put fixed text around each message."""
    template = ChatTemplate(tokenizer)
    chat = template.render([USER, ASSISTANT, USER, ASSISTANT, USER], as_prompt=True)
    parts = chat.replace(PROBE_ANSWER, PROBE_QUESTION).split(PROBE_QUESTION)
    if len(parts) != 6 or parts[1:3] != parts[3:5]:
        return None
    start, before_answer, after_answer, *_, prompt = parts
    with_system = template.render([SYSTEM, USER], as_prompt=True).partition(PROBE_QUESTION)[0]
    before_system, _, after_system = (
        with_system.partition(PROBE_SYSTEM) if template.takes_system else (start, "", "\n\n")
    )
    opening = str(tokenizer.bos_token) if opening_tokens(tokenizer) else ""  # Ollama adds that itself
    texts = before_system.removeprefix(opening), after_system, start.removeprefix(opening)
    stop = template.end_of_turn or ""
    stops = f'PARAMETER stop "{stop}"\n' if stop and stop.isprintable() and '"' not in stop else ""
    return _MODELFILE % tuple(map(_literal, (*texts, before_answer, after_answer, prompt))) + stops


def _literal(text: str) -> str:
    """The text as a quoted Go template constant, so that neither Go nor Ollama interprets anything in it."""
    return "{{ " + json.dumps(text, ensure_ascii=False) + " }}"
