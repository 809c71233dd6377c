"""What a row means: plain text, or a chat in one of its common spellings."""

import ast
import json
import math
import re
from contextlib import suppress
from itertools import cycle
from typing import Any, NamedTuple

from swarmpulse.peers.data.formats import Text, Unreadable

_CHAT_KEYS = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue")
_SYSTEM_KEYS = ("system", "system_prompt")
_QUESTION_KEYS = ("instruction", "prompt", "question", "query", "user", "input")
_ANSWER_KEYS = ("output", "completion", "response", "answer", "assistant", "target")
_CONTEXT_KEYS = ("input", "context")
_ROLES = {"human": "user", "prompter": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_TOOL_ROLES = ("tool", "function", "function_call", "observation")
_LIST_OF_OBJECTS = re.compile(r"\[\s*\{")
_LIST_OF_MESSAGES = re.compile(r"""\[\s*\{\s*["'](role|content|from)["']""")


class Chat(NamedTuple):
    """Each message has a `role` and a `content`."""

    messages: list[dict[str, str]]
    answers: list[int]
    """The places of the messages that are learnt."""


Document = Text | Chat


class Skip(Exception):
    """The row is left out, for this reason."""


def document_of(row: object, text_field: str) -> Document:
    """Raises `Skip`."""
    if isinstance(row, Unreadable):
        raise Skip(row.reason)
    if isinstance(row, Text | str):
        text = row if isinstance(row, Text) else Text(_clean(row), is_last=True)
        if not text.text.strip():
            raise Skip("empty")
        return text
    if isinstance(row, list):
        return _chat(row)
    fields = fields_of(row)
    given = {key: value for key, value in fields.items() if not is_blank(value)}
    if isinstance(plain := given.get(text_field.lower()), str):
        return Text(_clean(plain), is_last=True)
    system = [{"role": "system", "content": given[key]} for key in _SYSTEM_KEYS if key in given][:1]
    if turns := next(filter(None, (_messages(given.get(key)) for key in _CHAT_KEYS)), None):
        has_system = any(_role(fields_of(turn)) == "system" for turn in turns)
        is_answer_apart = _role(fields_of(turns[-1])) == "user" and given.keys() & _ANSWER_KEYS
        return _chat(([] if has_system else system) + turns + (_answer(given) if is_answer_apart else []))
    if given.keys() & _QUESTION_KEYS and given.keys() & _ANSWER_KEYS:
        return _chat(system + _exchange(given))
    is_exchange = fields.keys() & _QUESTION_KEYS and fields.keys() & _ANSWER_KEYS
    if is_exchange and given.keys() & _QUESTION_KEYS:
        raise Skip("without an answer")
    known = {text_field.lower(), *_CHAT_KEYS}
    raise Skip("empty" if (is_exchange or fields.keys() & known) and not given.keys() & known else "of no known kind")


def fields_of(row: object) -> dict[str, Any]:
    """Of names that differ only in case, the first counts."""
    items = row.items() if isinstance(row, dict) else {}.items()
    return {str(key).strip().lower(): value for key, value in reversed(items)}


def is_message(row: object) -> bool:
    keys = fields_of(row).keys()
    return keys >= {"role", "content"} or keys >= {"from", "value"}


def unwrapped(row: object, text_field: str, kind: type) -> list[object]:
    """The rows in {"data": [...]}, if they are of that kind."""
    match row:
        case {"data": [first, *_] as rows} if isinstance(first, kind):
            if not fields_of(row).keys() & {text_field.lower(), *_CHAT_KEYS, *_ANSWER_KEYS}:
                return list(rows)
    return [row]


def is_blank(value: object) -> bool:
    """0 and false are answers. NaN is how pandas writes an empty cell."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or value in ([], {}) or (isinstance(value, float) and math.isnan(value))


def _listed(value: object) -> object:
    """A table holds a list as JSON or, if pandas wrote it, as Python."""
    if isinstance(value, str) and value.startswith("["):
        for parse in json.loads, ast.literal_eval:
            with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                return parse(value)
    return value


def _messages(value: object) -> list[Any]:
    if isinstance(value, str) and _LIST_OF_OBJECTS.match(value):
        value = _listed(value)
    if isinstance(value, str) and _LIST_OF_MESSAGES.match(value):
        raise Skip("with messages that are not JSON")
    return value if isinstance(value, list) and all(map(is_message, value)) else []


def _exchange(given: dict[str, Any]) -> list[Any]:
    history = _listed(given.get("history", []))
    if isinstance(history, str):
        return _question(given, _clean(history)) + _answer(given)
    return _earlier_turns(history) + _question(given) + _answer(given)


def _earlier_turns(history: object) -> list[Any]:
    """From messages, pairs, texts that alternate, or objects with a question and an answer."""
    if isinstance(history, list):
        if all(map(is_message, history)):
            return history
        texts = [text for entry in history for text in _texts_of(entry)]
        if len(texts) % 2 == 0 and all(map(_texts_of, history)):
            return [{"role": role, "content": text} for role, text in zip(cycle(["user", "assistant"]), texts)]
    raise Skip("with a history of no known kind")


def _texts_of(entry: object) -> list[object]:
    fields = fields_of(entry)
    questions = [fields[key] for key in _QUESTION_KEYS if key in fields]
    answers = [fields[key] for key in _ANSWER_KEYS if key in fields]
    match entry, questions, answers:
        case str(), _, _:
            return [entry]
        case ([question, answer], _, _) | (_, [question], [answer]):
            return [question, answer]
    return []


def _question(given: dict[str, Any], preface: str = "") -> list[Any]:
    key = next(key for key in _QUESTION_KEYS if key in given)
    if turns := _messages(given[key]):
        return turns
    parts = [preface, _content(given[key]), _sequel(given, key), *(_content(given.get(each)) for each in _CONTEXT_KEYS)]
    return [{"role": "user", "content": "\n\n".join(filter(None, dict.fromkeys(parts)))}]


def _sequel(given: dict[str, Any], key: str) -> str:
    """What follows an instruction or a prompt. A prompt that holds the other is a template which has been filled in."""
    asked = _content(given[key])
    user = given.get("user") if "assistant" in given else None  # otherwise it is a name
    question = _content(given.get("question", given.get("query", user)))
    match key, given.get("prompt"):
        case "instruction", str(prompt) if not question and asked not in _clean(prompt):
            return _clean(prompt)
        case "instruction", _:
            return question
        case "prompt", _ if question not in asked:
            return question
    return ""


def _answer(given: dict[str, Any]) -> list[Any]:
    key = next(key for key in _ANSWER_KEYS if key in given)
    match answer := given[key]:
        case [str(first), *_] if key in ("answer", "target"):  # each is right
            answer = first
    return _messages(answer) or [{"role": "assistant", "content": answer}]


def _role(turn: dict[str, Any]) -> str:
    role = str(turn.get("role") or turn.get("from")).strip().lower()
    return _ROLES.get(role, role)


def _chat(turns: list[Any]) -> Chat:
    if not all(map(is_message, turns)):
        raise Skip("of no known kind")
    chat = Chat([], [])
    for place, turn in enumerate(map(fields_of, turns)):
        role = _role(turn)
        if role in _TOOL_ROLES or turn.get("tool_calls") or turn.get("function_call"):
            raise Skip("with tool calls")
        content = _content(turn.get("content", turn.get("value")))
        chat.messages.append({"role": role, "content": content})
        if role == "assistant" and content.strip() and turn.get("weight") not in (0, "0", "0.0"):
            chat.answers.append(place)
    if not chat.answers:
        raise Skip("without an answer")
    return chat


def _content(value: object) -> str:
    match value:
        case str():
            return _clean(value)
        case _ if is_blank(value):
            return ""
        case int() | float():
            return str(value)
        case {"type": "text", "text": str(text)}:
            return _clean(text)
        case [str(), *_]:
            return "\n\n".join(map(_content, value))
        case list():
            return "".join(map(_content, value))
    raise Skip("with content that is not text")


def _clean(text: str) -> str:
    """JSON can hold halves of surrogate pairs, and a cell Windows' line ends."""
    return text.encode(errors="replace").decode().replace("\r\n", "\n")
