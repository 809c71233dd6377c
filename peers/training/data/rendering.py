"""Renders a chat with its model's template, and finds the characters that the model must learn to write.

Few templates mark the answers, so each message gets a temporary tag at its end before rendering. An answer begins
where a prompt would end, after the previous message. A missing tag shows what the template has left out.
"""

import os
import re
from typing import NamedTuple

from swarmpulse.peers.training.data.chats import Chat, Message, is_only_calls
from swarmpulse.peers.training.data.columns import as_text
from swarmpulse.peers.training.data.findings import Skip
from swarmpulse.peers.training.models.chat_template import ChatTemplate

_OPEN, _CLOSE = "\ufdd0", "\ufdd1"  # Unicode noncharacters, which are reserved for internal uses like this
_TAG = re.compile(f"{_OPEN}([0-9]+[-+?]){_CLOSE}")
_START, _END, _REASONING = "+", "-", "?"
_END_OF_THOUGHT = re.compile(r"(?<=\S)(?<!<think>)(?=\s*</think>)")
_REFUSED = "refused by the model's chat template"
_WITH_TOOLS = "with tools, which the model's chat template does not take"


class Rendered(NamedTuple):
    text: str
    answers: tuple[tuple[int, int], ...]
    """Each answer's character span, which stops before the token that ends its turn."""
    lacks_reasoning: bool
    """Whether the template has left out the reasoning of an answer."""


def render(template: ChatTemplate, chat: Chat, limit: int) -> Rendered:
    """The chat's text, cut at `limit` characters, and its answers' spans, which may lie past the cut. Raises `Skip`."""
    if chat.tools and not template.takes_tools:
        raise Skip(_WITH_TOOLS)
    chat = _cut(chat if template.takes_system else _without_system(chat), limit)
    tagged = [_tagged(template, chat.messages, place) for place in range(len(chat.messages))]
    text, tags = _untagged(template.render(tagged, chat.tools))
    for place, message in enumerate(chat.messages):
        if f"{place}{_END}" not in tags and not is_only_calls(message):
            uses_tools = any(each["role"] == "tool" or "tool_calls" in each for each in chat.messages)
            raise Skip(_WITH_TOOLS if uses_tools and not template.takes_tools else _REFUSED)
    last = chat.messages[-1]
    end = template.end_of_calls if "tool_calls" in last else template.end_of_turn
    if end and end not in text[max(tags.values(), default=0) :]:  # or the model would not learn to stop there
        text += end
    answers = tuple(_span(template, chat.messages, place, text, tags) for place in chat.answers)
    lacks_reasoning = any(
        f"{place}{_REASONING}" not in tags and _has_reasoning(chat.messages[place]) for place in chat.answers
    )
    return Rendered(text[:limit], answers, lacks_reasoning)


def _without_system(chat: Chat) -> Chat:
    """Moves the system message to the start of the first user message, as Gemma 3's template does."""
    match chat.messages:
        case [{"role": "system", "content": orders}, {"role": "user", "content": asked} as question, *rest]:
            question = question | {"content": "\n\n".join(filter(None, [orders, asked]))}
            return chat._replace(messages=[question, *rest], answers=[place - 1 for place in chat.answers])
    return chat


def _cut(chat: Chat, limit: int) -> Chat:
    """Shortens a chat to a little over `limit` characters and ends it on an answer, so that it still counts as cut."""
    messages: list[Message] = []
    room = limit + 1
    for place, message in enumerate(chat.messages):
        texts = {key: message[key][: max(1, room)] for key in ("content", "reasoning") if key in message}
        messages.append(message | texts)
        room -= len(texts["content"].rpartition("</think>")[2])
        if room <= 0 and place in chat.answers:
            break
    return chat._replace(messages=messages, answers=[place for place in chat.answers if place < len(messages)])


def _tagged(template: ChatTemplate, messages: list[Message], place: int) -> Message:
    def tag(kind: str) -> str:
        return f"{_OPEN}{place}{kind}{_CLOSE}"

    message = dict(messages[place])
    content = message["content"].replace(_OPEN, "")
    if message["role"] == "tool" and "</tool_response>" in template.leads.get("tool", ""):  # the template adds these
        content = content.strip().removeprefix("<tool_response>").removesuffix("</tool_response>").strip()
    if message["role"] == "assistant":
        if "</think>" in content:
            content = _END_OF_THOUGHT.sub(tag(_REASONING), content, count=1)
        if content.strip() and (place == 0 or messages[place - 1]["role"] not in template.leads):
            content = content.replace(first := content.lstrip()[0], tag(_START) + first, 1)
        if (reasoning := message.pop("reasoning", None)) and template.reasoning_key:
            message[template.reasoning_key] = _ending_in(reasoning.replace(_OPEN, ""), tag(_REASONING))
        if "tool_calls" in message and template.wants_arguments_as_text:
            message["tool_calls"] = list(map(_with_arguments_as_text, message["tool_calls"]))
    return message | {"content": content if is_only_calls(message) else _ending_in(content, tag(_END))}


def _ending_in(text: str, tag: str) -> str:
    """Appends the tag before any trailing white space, which templates trim."""
    end = len(text.rstrip())
    return text[:end] + tag + text[end:]


def _with_arguments_as_text(call: Message) -> Message:
    return call | {"function": call["function"] | {"arguments": as_text(call["function"]["arguments"])}}


def _untagged(tagged: str) -> tuple[str, dict[str, int]]:
    """The text without its tags, and the offset at which each tag first stood."""
    parts = _TAG.split(as_text(tagged))
    tags: dict[str, int] = {}
    length = 0
    for text, tag in zip(parts[::2], parts[1::2], strict=False):
        length += len(text)
        tags.setdefault(tag, length)
    return "".join(parts[::2]), tags


def _span(
    template: ChatTemplate, messages: list[Message], place: int, text: str, tags: dict[str, int]
) -> tuple[int, int]:
    start = tags.get(f"{place}{_START}")
    if start is None and place and (lead := template.leads.get(messages[place - 1]["role"])) is not None:
        start = _after(lead, text, tags[f"{place - 1}{_END}"])
    if start is None:
        raise Skip(_REFUSED)
    stop = max(tags.get(f"{place}{kind}", start) for kind in (_END, _REASONING))
    if calls := messages[place].get("tool_calls"):
        turn = text[stop : tags.get(f"{place + 1}{_END}")]
        ends = [turn.index(end) for end in (template.end_of_calls, template.end_of_turn) if end and end in turn]
        stop += min(ends, default=0)
        if not ends or not all(call["function"]["name"] in text[start:stop] for call in calls):
            raise Skip(_REFUSED if template.takes_tools else _WITH_TOOLS)
    if stop <= start:
        raise Skip(_REFUSED)
    return start, stop


def _after(lead: str, text: str, end_of_message: int) -> int:
    """Where an answer begins: after as much of the prompt's `lead` as the text has, but never inside a "<...>" tag."""
    at = end_of_message
    while text[at : at + 1].isspace():
        at += 1
    shared = os.path.commonprefix([lead, text[at : at + len(lead)]])  # noqa: RUF071 (these are no paths)
    return at + len(shared if shared == lead else re.sub(r"<[^<>]*$", "", shared))


def _has_reasoning(answer: Message) -> bool:
    content = answer["content"]
    return "reasoning" in answer or ("</think>" in content and _END_OF_THOUGHT.search(content) is not None)
