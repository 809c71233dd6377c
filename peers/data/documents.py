"""The documents of a file, and a count of the rows that are none."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from swarmpulse.peers.data.formats import Text, read_rows
from swarmpulse.peers.data.rows import Document, Skip, document_of, fields_of, is_blank, is_message, unwrapped
from swarmpulse.schemas.text import printable
from swarmpulse.swarm.runtime.errors import ConfigError

_CHAT_IDS = ("chat_id", "conversation_id", "dialog_id", "dialogue_id", "thread_id", "session_id")
_KNOWN_BUT_USELESS = ("empty", "without an answer")
_PATIENCE = 10_000  # rows without a single document
_MOST_MESSAGES = 10_000
_CHATS_REMEMBERED = 100_000


class Skipped:
    """How many rows were left out, why, and where the first of each kind is."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.place = ""
        """Of the row that was read last."""
        self._first: dict[str, str] = {}

    def add(self, reason: str) -> None:
        self.counts[reason] += 1
        self._first.setdefault(reason, self.place)

    def __str__(self) -> str:
        kinds = (f"{number:,} {reason} (first in {self._first[reason]})" for reason, number in self.counts.items())
        return printable("; ".join(kinds))


def read_documents(files: Iterable[Path], text_field: str, skipped: Skipped) -> Iterator[Document]:
    """Raises `ConfigError` for a file that has rows, and not one that can be used."""
    for path in files:
        yield from documents_in(read_rows(path), str(path), text_field, skipped)


def documents_in(rows: Iterator[object], name: str, text_field: str, skipped: Skipped) -> Iterator[Document]:
    head = list(itertools.islice(rows, 2)) or [Text("", is_last=True)]
    if len(head) == 1:
        head = unwrapped(head[0], text_field, object)
    first_row = head[0]
    rows = itertools.chain(head, rows)
    if is_message(first_row) and text_field.lower() not in fields_of(first_row):
        rows = _chats_of_messages(_only_messages(rows, name, skipped), name)
    has_any = False
    reason = "empty"
    rows = (row for page in rows for row in unwrapped(page, text_field, dict))
    for number, row in enumerate(rows, 1):
        skipped.place = f"{name}, row {number}"
        try:
            document = document_of(row, text_field)
        except Skip as skip:
            skipped.add(reason := str(skip))
            if number >= _PATIENCE and not has_any and reason not in _KNOWN_BUT_USELESS:
                break
        else:
            has_any = True
            yield document
    if not has_any and reason not in _KNOWN_BUT_USELESS:
        has = f" It has: {list(first_row)!r:.200}." if isinstance(first_row, dict) else ""
        raise ConfigError(
            printable(
                f'No row of {name} can be used: they are {reason}.{has} A row needs "{text_field}", "messages", '
                '"prompt" and "completion", or "instruction" and "output". task.data.text_field names another column.'
            )
        )


def _only_messages(rows: Iterator[object], name: str, skipped: Skipped) -> Iterator[object]:
    for number, row in enumerate(rows, 1):
        if is_message(row) and not all(map(is_blank, fields_of(row).values())):
            yield row
        else:
            skipped.place = f"{name}, row {number}"
            skipped.add("not a message")


def _chats_of_messages(rows: Iterator[object], name: str) -> Iterator[object]:
    """For a file with a message in each row."""
    seen: set[str] = set()
    for chat_id, group in itertools.groupby(rows, _chat_id):
        messages = list(itertools.islice(group, _MOST_MESSAGES + 1))
        if len(messages) > _MOST_MESSAGES:
            problem = f"has over {_MOST_MESSAGES:,} messages in one chat. Tell chats apart with a column chat_id."
            raise ConfigError(printable(f"{name} {problem}"))
        if chat_id in seen:
            raise ConfigError(printable(f"In {name}, the rows of chat {chat_id:.40} are apart. Sort them by chat."))
        if len(seen) < _CHATS_REMEMBERED:
            seen.add(chat_id)
        yield messages


def _chat_id(row: object) -> str:
    fields = fields_of(row)
    return next((str(fields[key]) for key in _CHAT_IDS if not is_blank(fields.get(key))), "")
