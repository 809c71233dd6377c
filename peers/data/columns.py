"""The names of the columns that mean something, and the values of their cells."""

import ast
import json
import math
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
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
PARENT = ("parent_id", "parent_message_id")
MEDIA = frozenset(
    kind + ending
    for kind in ("image", "picture", "audio", "video")
    for ending in ("", "s", "_url", "_urls", "_path", "_paths")
)

Fields = dict[str, Any]

_LONGEST_LITERAL = 2**20  # Python's parser takes a hundred times a text's size


def fields_of(row: object) -> Fields:
    """A row's cells by their names in lower case. Of names that differ only in case, the first counts."""
    items = row.items() if isinstance(row, dict) else {}.items()
    return {str(key).strip().lower(): value for key, value in reversed(items)}


def first_of(fields: Mapping[str, Any], names: Iterable[str]) -> Any:
    """The first of these cells that is not blank, or None."""
    return next((fields[name] for name in names if name in fields and not is_blank(fields[name])), None)


def is_blank(value: object) -> bool:
    """0 and false are not. NaN is how pandas writes an empty cell."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value in ([], {}) or (isinstance(value, float) and math.isnan(value))


def is_message(row: object) -> bool:
    return _name_a_message(fields_of(row).keys())


def is_header(cells: list[str], text_field: str | None) -> bool:
    """Whether a table with these columns has rows of a known type."""
    names = {cell.strip().lower() for cell in cells}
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
