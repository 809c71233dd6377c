"""The names of the columns that mean something, and the values of their cells."""

import ast
import json
import math
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

TEXT = "text"
CHAT = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue")
SYSTEM = ("system", "system_prompt")
QUESTION = ("instruction", "prompt", "question", "query", "user", "input")
ANSWER = ("output", "completion", "response", "answer", "assistant", "target")
CONTEXT = ("input", "context", "passage")
CHOICES = ("choices", "options")
REASONING = ("reasoning_content", "reasoning", "thinking", "thought", "rationale", "cot", "complex_cot")
TOOLS = ("tools", "functions")
VERDICT = ("label", "kto_tag", "is_correct", "correct")
CLASS = ("label", "labels", "class", "target", "sentiment")
PARENT = ("parent_id", "parentid", "parent_message_id")
MEDIA = frozenset(kind + ending for kind in ("image", "picture", "audio", "video") for ending in ("", "s"))
LINKS_TO_MEDIA = frozenset(kind + ending for kind in MEDIA for ending in ("_url", "_urls", "_path", "_paths"))
ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "bot", "model", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("function", "observation", "ipython", "function_response", "tool_response"), "tool"),
    "developer": "system",
}

Fields = dict[str, Any]

_GOOD = ("true", "1", "1.0", "yes", "good", "correct", "right", "accepted", "chosen", "desirable")
_BAD = ("false", "0", "0.0", "-1", "no", "bad", "incorrect", "wrong", "rejected", "undesirable", "unsafe")
_SWITCHES = ("true", "false", "on", "off", "none", "low", "medium", "high")
_LONGEST_LITERAL = 2**20  # Python's parser takes a hundred times a text's size


@lru_cache(maxsize=1024)
def column_name(key: object) -> str:
    """In any case, and with spaces for underscores."""
    return str(key).strip().lower().replace(" ", "_")


def fields_of(row: object) -> Fields:
    """A row's cells by their `column_name`. Of several with one name, the first counts."""
    return {column_name(key): value for key, value in reversed(row.items())} if isinstance(row, dict) else {}


def first_of(fields: Mapping[str, Any], names: Iterable[str]) -> Any:
    """The first of these cells that is not blank, or None."""
    for name in names:
        if name in fields and not is_blank(fields[name]):
            return fields[name]
    return None


def collection_in(fields: Mapping[str, Any], names: Iterable[str]) -> Any:
    """The same for a list or an object, which a table writes as text even if it is empty."""
    value = first_of(fields, names)
    return None if value in ("[]", "{}", "null", "None") else value


def reasoning_in(fields: Mapping[str, Any]) -> Any:
    """Some sets have a switch under that name."""
    reasoning = first_of(fields, REASONING)
    return None if isinstance(reasoning, str | bool) and str(reasoning).lower() in _SWITCHES else reasoning


def rating_in(fields: Mapping[str, Any]) -> tuple[str, bool | None] | None:
    """Its column, and whether it is good. A number that is neither gives None. Any other word there is a topic."""
    key = next((key for key in VERDICT if key in fields and not is_blank(fields[key])), None)
    if key is None:
        return None
    word = str(fields[key]).strip().lower()
    if word in _GOOD or word in _BAD:
        return key, word in _GOOD
    return (key, None) if word.lstrip("-").replace(".", "", 1).isdigit() else None


def is_blank(value: object) -> bool:
    """0 and false are not. NaN is how pandas writes an empty cell."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value in ([], {}) or (isinstance(value, float) and math.isnan(value))


def is_message(row: object) -> bool:
    """A text beside a role that is somebody's job is none."""
    if isinstance(row, dict) and "role" in row and "content" in row:
        return True
    fields = fields_of(row)
    is_ours = str(fields.get("role")).strip().lower() in ROLES
    return _name_a_message(fields.keys() if is_ours else fields.keys() - {TEXT})


def is_header(cells: list[str], text_field: str | None) -> bool:
    """Whether a table with these columns has rows of a known type."""
    names = set(map(column_name, cells))
    is_exchange = names.intersection(QUESTION) and names.intersection((*ANSWER, "chosen"))
    return bool(is_exchange or _name_a_message(names) or names.intersection(((text_field or TEXT).lower(), *CHAT)))


def parsed(value: object) -> object:
    """A table holds a list or an object as JSON or, if pandas wrote it, as Python."""
    if isinstance(value, str) and re.match(r"\s*[\[{]", value):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return ast.literal_eval(value) if len(value) <= _LONGEST_LITERAL else value
    return value


def as_text(value: object) -> str:
    """Anything but a string is written as JSON. Halves of surrogate pairs and Windows' line ends are replaced."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return text.encode(errors="replace").decode().replace("\r\n", "\n")


def _name_a_message(names: Iterable[str]) -> bool:
    names = set(names)
    said = {"content", "text", "tool_calls", "function_call"}
    return ("role" in names and not names.isdisjoint(said)) or names >= {"from", "value"}
