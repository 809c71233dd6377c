"""The messages of a row that has its question and its answer in columns. Each function may raise `Skip`."""

import re
from itertools import cycle
from string import ascii_uppercase
from typing import Any

from swarmpulse.peers.training.data import columns
from swarmpulse.peers.training.data.chats import as_context, content_of
from swarmpulse.peers.training.data.columns import (
    Fields,
    as_text,
    collection_in,
    fields_of,
    first_of,
    is_message,
    parsed,
    reasoning_in,
)
from swarmpulse.peers.training.data.findings import Skip

_LIST_OF_OBJECTS = re.compile(r"\[\s*\{")
_LIST_OF_MESSAGES = re.compile(r"""\[\s*\{\s*["'](role|content|from)["']""")
_CLOSING_TOKENS = re.compile(r"\s*(<[^<>]*>\s*)*")
_COMPARED = 2**16  # compared, at most, when looking for a question in its passage


def messages_in(value: object) -> list[Any]:
    """The chat messages in a cell, or an empty list if it holds something else."""
    if isinstance(value, str) and _LIST_OF_OBJECTS.match(value):
        value = parsed(value)
    if isinstance(value, str) and _LIST_OF_MESSAGES.match(value):
        raise Skip("with messages that are not JSON")
    return value if isinstance(value, list) and all(map(is_message, value)) else []


def question_of(given: Fields) -> list[Any]:
    """The row's prompt as messages: any earlier turns, and then the question."""
    history = parsed(given.get("history", []))
    preface, earlier = (as_text(history), []) if isinstance(history, str) else ("", _earlier_turns(history))
    key = next(key for key in (*columns.QUESTION, columns.TEXT) if key in given)
    if turns := messages_in(given[key]):
        return earlier + as_context(turns)
    asked = _paragraphs(given[key])
    passage = _paragraphs(given.get(columns.TEXT))
    parts = [
        preface,
        asked,
        _second_question(given, key),
        *(_paragraphs(given.get(each)) for each in columns.CONTEXT),
        "" if _squeezed(asked) in _squeezed(passage) or ends_in_its_answer(given) else passage,
        _choices(given),
    ]
    return [*earlier, {"role": "user", "content": "\n\n".join(filter(None, dict.fromkeys(parts)))}]


def answer_of(given: Fields, key: str) -> list[Any]:
    answer = given[key][0] if has_alternatives(given, key) else given[key]
    return messages_in(answer) or [
        {"role": "assistant", "content": content_of(answer), "reasoning": reasoning_in(given)}
    ]


def ends_in_its_answer(given: Fields) -> bool:
    """Whether the row's `text` is a template that has been filled in, with a heading before the answer."""
    text, answer = given.get(columns.TEXT), first_of(given, columns.ANSWER)
    if not isinstance(text, str) or not isinstance(answer, str):
        return False
    before, found, after = text.rpartition(answer.strip())
    return bool(found and before.rstrip(" ").endswith(tuple(":]>\n")) and _CLOSING_TOKENS.fullmatch(after))


def has_alternatives(given: Fields, key: str) -> bool:
    """Whether the answer is a list of acceptable answers, as in question-answering data sets."""
    answer = given[key]
    is_listed = isinstance(answer, list) and bool(answer) and all(isinstance(each, str) for each in answer)
    return is_listed and key in ("answer", "target")


def _paragraphs(value: object) -> str:
    if isinstance(value, list) and value and all(isinstance(each, str) for each in value):
        return "\n\n".join(map(as_text, value))
    return content_of(value)


def _squeezed(text: str) -> str:
    return re.sub(r"\s+", " ", text[:_COMPARED]).strip()


def _second_question(given: Fields, key: str) -> str:
    """A second question column's text, to follow the first. Empty if `prompt` is a template that holds the other."""
    asked = _paragraphs(given[key])
    user = given.get("user") if "assistant" in given else None  # without "assistant", "user" is a person's name
    question = _paragraphs(given.get("question", given.get("query", user)))
    match key, given.get("prompt"):
        case "instruction", str(prompt) if not question and asked not in as_text(prompt):
            return as_text(prompt)
        case "instruction", _:
            return question
        case "prompt", _ if question not in asked:
            return question
    return ""


def _choices(given: Fields) -> str:
    """The choices as a lettered list. Skips a row whose answer is a number: it may be 0-based, 1-based or a choice."""
    choices = parsed(collection_in(given, columns.CHOICES))
    if not isinstance(choices, list) or len(choices) > len(ascii_uppercase):
        return content_of(choices)
    texts = list(map(content_of, choices))
    answer = content_of(first_of(given, columns.ANSWER)).strip()
    if answer in map(str, range(len(texts) + 1)):
        raise Skip("with a number in place of the text or the letter of one of its choices")
    return "\n".join(f"{letter}. {text}" for letter, text in zip(ascii_uppercase, texts, strict=False))


def _earlier_turns(history: object) -> list[Any]:
    """A `history` cell as messages. It may hold messages, pairs, alternating texts or question-answer objects."""
    if isinstance(history, list):
        if all(map(is_message, history)):
            return history
        texts = [text for entry in history for text in _texts_of(entry)]
        if len(texts) % 2 == 0 and all(map(_texts_of, history)):
            return [{"role": role, "content": text} for role, text in zip(cycle(["user", "assistant"]), texts)]
    raise Skip("with a history of no known kind")


def _texts_of(entry: object) -> list[object]:
    fields = fields_of(entry)
    questions = [fields[key] for key in columns.QUESTION if key in fields]
    answers = [fields[key] for key in columns.ANSWER if key in fields]
    match entry, questions, answers:
        case str(), _, _:
            return [entry]
        case ([question, answer], _, _) | (_, [question], [answer]):
            return [question, answer]
    return []
