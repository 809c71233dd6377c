"""The column names that are recognised in data files, and functions that read their cells."""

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
_LONGEST_LITERAL = 2**20  # Python's parser needs a hundred times a text's size in memory


@lru_cache(maxsize=1024)
def column_name(key: object) -> str:
    """A column's name, normalised to lower case and with underscores for spaces."""
    return str(key).strip().lower().replace(" ", "_")


def fields_of(row: object) -> Fields:
    """A row's cells by their `column_name`. Of several with one name, the first counts."""
    return {column_name(key): value for key, value in reversed(row.items())} if isinstance(row, dict) else {}


def first_of(fields: Mapping[str, Any], names: Iterable[str]) -> Any:
    """The value of the first of the columns `names` that is not blank, or None."""
    for name in names:
        if name in fields and not is_blank(fields[name]):
            return fields[name]
    return None


def collection_in(fields: Mapping[str, Any], names: Iterable[str]) -> Any:
    """Like `first_of`, for a list or an object. An empty one that a table has written as text gives None."""
    value = first_of(fields, names)
    return None if value in ("[]", "{}", "null", "None") else value


def reasoning_in(fields: Mapping[str, Any]) -> Any:
    """The row's reasoning text, or None. Some data sets have a setting such as "on" or "high" in that column."""
    reasoning = first_of(fields, REASONING)
    return None if isinstance(reasoning, str | bool) and str(reasoning).lower() in _SWITCHES else reasoning


def rating_in(fields: Mapping[str, Any]) -> tuple[str, bool | None] | None:
    """A rating's column and whether it is good: None for a number that says neither. An unknown word is no rating."""
    key = next((key for key in VERDICT if key in fields and not is_blank(fields[key])), None)
    if key is None:
        return None
    word = str(fields[key]).strip().lower()
    if word in _GOOD or word in _BAD:
        return key, word in _GOOD
    return (key, None) if word.lstrip("-").replace(".", "", 1).isdigit() else None


def is_blank(value: object) -> bool:
    """Whether a cell is empty. NaN is, since pandas writes an empty cell that way. 0 and false are not."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value in ([], {}) or (isinstance(value, float) and math.isnan(value))


def is_message(row: object) -> bool:
    """Whether the row is a chat message. `text` beside a `role` that is no chat role, such as a job title, is not."""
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
    """The list or object that a cell holds as JSON or, from pandas, as a Python literal. Other values are unchanged."""
    if isinstance(value, str) and re.match(r"\s*[\[{]", value):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return ast.literal_eval(value) if len(value) <= _LONGEST_LITERAL else value
    return value


def as_text(value: object) -> str:
    """A value as text, as JSON unless it is a string. Lone surrogates and Windows line endings are replaced."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return text.encode(errors="replace").decode().replace("\r\n", "\n")


def _name_a_message(names: Iterable[str]) -> bool:
    names = set(names)
    said = {"content", "text", "tool_calls", "function_call"}
    return ("role" in names and not names.isdisjoint(said)) or names >= {"from", "value"}
