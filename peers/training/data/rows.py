"""The type of a row, and the document that it stands for. docs/data.md lists the types, most of which are TRL's."""

from typing import Any, Literal, NamedTuple

from swarmpulse.peers.training.data import columns
from swarmpulse.peers.training.data.chats import WITH_MEDIA, Chat, as_context, chat_of, role_of
from swarmpulse.peers.training.data.columns import (
    Fields,
    as_text,
    collection_in,
    fields_of,
    first_of,
    is_blank,
    rating_in,
)
from swarmpulse.peers.training.data.exchanges import (
    answer_of,
    ends_in_its_answer,
    has_alternatives,
    messages_in,
    question_of,
)
from swarmpulse.peers.training.data.findings import Skip
from swarmpulse.peers.training.data.formats import Text, Unreadable

Document = Text | Chat
RowType = Literal["text", "chat", "prompt-completion", "rated answer", "preference pair", "message", "message tree"]

OF_A_CLASSIFIER = "texts with a label, as for a classifier"
_BESIDE_MESSAGES = (*columns.SYSTEM, *columns.TOOLS)
_OF_AN_EXCHANGE = (*columns.QUESTION, *columns.ANSWER, *columns.CONTEXT, *columns.CHOICES, *columns.REASONING)
_USED = frozenset((*_BESIDE_MESSAGES, *_OF_AN_EXCHANGE, *columns.CHAT, "history", "chosen", "rejected", columns.TEXT))


class Row(NamedTuple):
    """A row that can be trained on."""

    type: RowType
    document: Document
    dropped: str | None = None
    """The reason to report if a part of the row is missing from the document."""


def read_row(row: object, text_field: str | None) -> Row:
    """A row's type and document. A `text_field` makes the row plain text, whatever else it has. Raises `Skip`."""
    if isinstance(row, Unreadable):
        raise Skip(row.reason)
    if isinstance(row, Text | str):
        return _text(row)
    if isinstance(row, list):
        return Row("chat", chat_of(row))
    fields = _with_answer_of_squad(fields_of(row))
    given = {key: value for key, value in fields.items() if not is_blank(value) or _is_empty_answer(key, value)}
    if text_field is not None and isinstance(named := given.get(text_field.lower()), str):
        return _text(named)
    if collection_in(given, given.keys() & columns.MEDIA) is not None:
        raise Skip(WITH_MEDIA)
    if found := _conversation(given):
        if collection_in(given, given.keys() & columns.LINKS_TO_MEDIA) is not None:  # plain text needs no media
            raise Skip(WITH_MEDIA)
        return _rated(given, found)
    is_exchange = fields.keys() & columns.QUESTION and fields.keys() & columns.ANSWER
    if is_exchange and given.keys() & columns.QUESTION:
        raise Skip("without an answer")
    if text_field is None and isinstance(plain := given.get(columns.TEXT), str):
        if fields.keys() & columns.CLASS:
            raise Skip(OF_A_CLASSIFIER)
        if fields.keys() & columns.PARENT:
            raise Skip("with a parent_id, and without a role")
        return _text(plain)
    known = {(text_field or columns.TEXT).lower(), *columns.CHAT}
    raise Skip("empty" if (is_exchange or fields.keys() & known) and not given.keys() & known else "of no known kind")


def unused_columns(row: object, row_type: RowType, text_field: str | None) -> list[str]:
    used = {(text_field or columns.TEXT).lower()} if row_type == "text" else _USED
    verdicts = columns.VERDICT if row_type == "rated answer" else ()
    return sorted(_with_answer_of_squad(fields_of(row)).keys() - used - set(verdicts))


def unwrapped(row: object, text_field: str | None, kind: type) -> list[object]:
    """The rows inside a {"data": [...]} wrapper if the first is an instance of `kind`, or else just `row`."""
    match row:
        case {"data": [first, *_] as rows} if isinstance(first, kind):
            if not fields_of(row).keys() & {(text_field or columns.TEXT).lower(), *columns.CHAT, *columns.ANSWER}:
                return list(rows)
    return [row]


def _text(text: Text | str) -> Row:
    text = text if isinstance(text, Text) else Text(as_text(text), is_last=True)
    if is_blank(text.text):
        raise Skip("empty")
    return Row("text", text)


def _is_empty_answer(key: str, value: object) -> bool:
    """Whether a blank cell is a valid answer: [] or {} answers "extract all ...", unless it lists alternatives."""
    return isinstance(value, list | dict) and key in columns.ANSWER and key not in ("answer", "target")


def _conversation(given: Fields) -> Row | None:
    answer = next((key for key in columns.ANSWER if key in given), None)
    is_asked = bool(given.keys() & columns.QUESTION)
    turns = next(filter(None, (messages_in(given.get(key)) for key in columns.CHAT)), [])
    if "chosen" in given and "rejected" in given and not (turns and role_of(turns[-1]) == "assistant"):
        return Row("preference pair", _chat(given, _chosen(given, turns or (question_of(given) if is_asked else []))))
    if answer is None or (turns and role_of(turns[-1]) != "user"):
        return Row("chat", _chat(given, turns)) if turns else None
    if not (
        turns or is_asked or (columns.TEXT in given and answer not in columns.CLASS and not ends_in_its_answer(given))
    ):
        return None
    chat = _chat(given, (turns or question_of(given)) + answer_of(given, answer))
    has_more = has_alternatives(given, answer) and len(given[answer]) > 1
    dropped = f'with further texts under "{answer}", of which only the first is learnt' if has_more else None
    return Row("chat" if turns else "prompt-completion", chat, dropped)


def _chosen(given: Fields, prompt: list[Any]) -> list[Any]:
    """A preference pair's prompt and chosen answer, as messages. `chosen` may already include the prompt."""
    chosen = given["chosen"]
    turns = [chosen] if columns.is_message(chosen) else answer_of(given, "chosen")
    if role_of(turns[0]) != "assistant":
        return as_context(turns[:-1]) + turns[-1:]
    if not prompt:
        raise Skip("preference pairs of two texts, without a prompt")
    return as_context(prompt) + turns


def _chat(given: Fields, turns: list[Any]) -> Chat:
    system = first_of(given, columns.SYSTEM)
    if system is not None and "system" not in map(role_of, turns):
        turns = [{"role": "system", "content": system}, *turns]
    return chat_of(turns, collection_in(given, columns.TOOLS))


def _rated(given: Fields, row: Row) -> Row:
    """Applies any rating: raises `Skip` for a bad or unclear one. A label that equals the answer is no rating."""
    rating = rating_in(given)
    if rating is None or row.type == "preference pair":
        return row
    key, is_good = rating
    if isinstance(given[key], str) and given[key] == first_of(given, columns.ANSWER):
        return row
    if is_good:
        return row._replace(type="rated answer")
    problem = f'with a "{key}" that is neither true nor false' if is_good is None else f'marked as bad by "{key}"'
    raise Skip(f"{problem}, which needs another name if it is no rating")


def _with_answer_of_squad(fields: Fields) -> Fields:
    match fields.get("answers"):
        case {"text": list(texts)} | ([str(), *_] as texts) if fields.keys().isdisjoint(columns.ANSWER):
            return {key: value for key, value in fields.items() if key != "answers"} | {"answer": texts}
    return fields
