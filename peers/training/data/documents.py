"""Turns a file's rows into documents, and records its row types and the rows that are skipped."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from swarmpulse.peers.training.data import columns
from swarmpulse.peers.training.data.chats import WITH_MEDIA
from swarmpulse.peers.training.data.columns import fields_of, first_of, is_message
from swarmpulse.peers.training.data.findings import Findings, Skip
from swarmpulse.peers.training.data.formats import Text, read_rows
from swarmpulse.peers.training.data.rows import OF_A_CLASSIFIER, Document, RowType, read_row, unused_columns, unwrapped
from swarmpulse.peers.training.data.threads import chats_in_turn, chats_of_trees, only_messages
from swarmpulse.schemas.text import printable
from swarmpulse.swarm.runtime.errors import ConfigError

_LOOKED_AT = 100  # messages searched for a parent id, which shows that the file holds trees
_PATIENCE = 10_000  # rows without a single document, after which a file is given up
_OF_A_KNOWN_TYPE = ("empty", "without an answer", "marked as bad", WITH_MEDIA)  # a file of these is no error


def read_documents(files: Iterable[Path], text_field: str | None, findings: Findings) -> Iterator[Document]:
    """The documents in the files. Raises `ConfigError` for a file whose rows are all of no type that can be learnt."""
    for path in files:
        yield from documents_in(read_rows(path, text_field), str(path), text_field, findings)


def documents_in(rows: Iterator[object], name: str, text_field: str | None, findings: Findings) -> Iterator[Document]:
    head = list(itertools.islice(rows, 2)) or [Text("", is_last=True)]
    if len(head) == 1:
        head = unwrapped(head[0], text_field, object)
    first_row = head[0]
    rows = itertools.chain(head, rows)
    own_type: RowType | None = None
    if is_message(first_row) and not (text_field and text_field.lower() in fields_of(first_row)):
        own_type, rows = _chats_of_messages(rows, name, findings)
    types: Counter[str] = findings.row_types.setdefault(name, Counter())
    reason = "empty"
    rows = (row for page in rows for row in unwrapped(page, text_field, dict))
    for number, row in enumerate(rows, 1):
        findings.place = f"{name}, {'chat' if own_type else 'row'} {number}"
        try:
            found = read_row(row, text_field)
        except Skip as skip:
            findings.skip(reason := str(skip))
            if number >= _PATIENCE and not types and not reason.startswith(_OF_A_KNOWN_TYPE):
                break
            continue
        if not types:
            findings.unused_columns[name] = unused_columns(row, found.type, text_field)
        if found.dropped:
            findings.drop(found.dropped)
        types[own_type or found.type] += not isinstance(row, Text) or row.is_last
        yield found.document
    if not types and not reason.startswith(_OF_A_KNOWN_TYPE):
        raise _unusable(name, reason, first_row, text_field)


def _chats_of_messages(rows: Iterator[object], name: str, findings: Findings) -> tuple[RowType, Iterator[object]]:
    messages = only_messages(rows, name, findings)
    head = list(itertools.islice(messages, _LOOKED_AT))
    messages = itertools.chain(head, messages)
    if any(first_of(row, columns.PARENT) is not None for row in head):
        return "message tree", chats_of_trees(messages, findings)
    return "message", chats_in_turn(messages, name)


def _unusable(name: str, reason: str, row: object, text_field: str | None) -> ConfigError:
    has = f" It has: {list(row)!r:.200}." if isinstance(row, dict) else ""
    advice = (
        f'A row needs "{text_field or columns.TEXT}", "messages", "prompt" and "completion", or "instruction" and '
        '"output". task.data.text_field names another column.'
    )
    if reason == OF_A_CLASSIFIER:
        advice = (
            'To teach the labels, name the columns "prompt" and "completion". To learn the texts alone, set '
            'task.data.text_field = "text".'
        )
    return ConfigError(printable(f"No row of {name} can be used: they are {reason}.{has} {advice}"))
