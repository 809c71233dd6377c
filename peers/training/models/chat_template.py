"""What a model's chat template supports and how it writes a turn, found by rendering a few probe chats."""

import json
import re
from functools import cached_property
from typing import Any

from transformers import PreTrainedTokenizerFast

Message = dict[str, Any]

PROBE_QUESTION, PROBE_ANSWER, PROBE_SYSTEM = "Probe7question", "Probe7answer", "Probe7system"
USER: Message = {"role": "user", "content": PROBE_QUESTION}
ASSISTANT: Message = {"role": "assistant", "content": PROBE_ANSWER}
SYSTEM: Message = {"role": "system", "content": PROBE_SYSTEM}

_NAME, _VALUE, _THOUGHT, _ID = "probe7tool", "Probe7value", "Probe7thought", "probe7id0"
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "A tool.", "parameters": _PARAMETERS}}]
_RESULT: Message = {"role": "tool", "name": _NAME, "tool_call_id": _ID, "content": "Probe7result"}
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


class ChatTemplate:
    """Renders and probes a tokenizer's chat template. The template is untrusted, and runs in Jinja's sandbox."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast) -> None:
        self._tokenizer = tokenizer
        special = [each.content for each in tokenizer.added_tokens_decoder.values() if each.special]
        self._special = re.compile("|".join(map(re.escape, sorted(special, key=len, reverse=True))) or "(?!)")

    def render(self, messages: list[Message], tools: list[Any] | None = None, *, as_prompt: bool = False) -> str:
        """The messages as the template writes them, or an empty string if it raises an error."""
        try:
            text = self._tokenizer.apply_chat_template(
                messages, tools=tools or None, tokenize=False, add_generation_prompt=as_prompt
            )
        except Exception:  # a template raises what its author chose, as when roles do not alternate
            return ""
        return str(text)

    @cached_property
    def takes_system(self) -> bool:
        return PROBE_SYSTEM in self.render([SYSTEM, USER, ASSISTANT])

    @cached_property
    def takes_tools(self) -> bool:
        return _NAME in self.render([USER, ASSISTANT], _TOOLS)

    @cached_property
    def reasoning_key(self) -> str | None:
        """The key of an assistant message under which the template reads the reasoning, if any."""
        return next(
            (key for key in _REASONING_KEYS if _THOUGHT in self.render([USER, ASSISTANT | {key: _THOUGHT}])), None
        )

    @cached_property
    def wants_arguments_as_text(self) -> bool:
        """Whether tool arguments must be a JSON string. Some templates refuse a dict, or print it as Python."""
        text = self.render([USER, _call({"key": _VALUE})], _TOOLS)
        return _VALUE not in text or "{'key'" in text

    @cached_property
    def end_of_turn(self) -> str | None:
        """The special token that follows an answer, at which the model must stop. In GLM it opens the next turn."""
        tails = (
            self.render(messages).partition(PROBE_ANSWER)[2]
            for messages in ([USER, ASSISTANT], [USER, ASSISTANT, USER])
        )
        found = self._special.match(next(filter(None, map(str.lstrip, tails)), ""))
        return found[0] if found else None

    @cached_property
    def end_of_calls(self) -> str | None:
        """The special token that ends a turn of tool calls."""
        closing = self._special.findall(self.render([USER, self._call], _TOOLS).rpartition(_VALUE)[2])
        opening = self._special.findall(self.render([USER, self._call, _RESULT], _TOOLS).rpartition(_VALUE)[2])
        return next(iter([*closing[-1:], *opening]), None)

    @cached_property
    def leads(self) -> dict[str, str]:
        """For each role, the text between that role's last message and the point where the model starts to write."""
        leads = {}
        for messages in [USER], [SYSTEM], [USER, self._call, _RESULT]:
            last = messages[-1]
            tools = _TOOLS if last is _RESULT else None
            prompt = self.render(messages, tools, as_prompt=True)
            if prompt == self.render(messages, tools):  # the template ignores add_generation_prompt
                prompt = self.render([*messages, ASSISTANT], tools).partition(PROBE_ANSWER)[0]
            if last["content"] in prompt:
                leads[last["role"]] = prompt.rpartition(last["content"])[2].lstrip()
        return leads

    @property
    def _call(self) -> Message:
        return _call(json.dumps({"key": _VALUE}) if self.wants_arguments_as_text else {"key": _VALUE})


def _call(arguments: object) -> Message:
    call = {"id": _ID, "type": "function", "function": {"name": _NAME, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}
