"""A run's tables as CSV or JSON Lines."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import fields
from typing import Any, Literal, TextIO

from swarmpulse.peers.coordinator.books import Books
from swarmpulse.peers.coordinator.journal import Journal
from swarmpulse.schemas.history import Event, Point
from swarmpulse.schemas.status import PeerStatus

Table = Literal["history", "peers", "events"]
Format = Literal["csv", "jsonl"]

_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")


def export(books: Books, table: Table, form: Format, out: TextIO) -> None:
    columns, rows = _read(books, table)
    if form == "jsonl":
        for row in rows:
            out.write(json.dumps(dict(zip(columns, row, strict=True)), ensure_ascii=False) + "\n")
        return
    out.write(",".join(columns) + "\n")
    for row in rows:
        out.write(",".join(map(_cell, row)) + "\n")


def _read(books: Books, table: Table) -> tuple[Sequence[str], Iterable[Sequence[Any]]]:
    if table == "history":
        return Point._fields, Journal(books.database).points()
    if table == "events":
        return list(Event.model_fields), (list(each.model_dump().values()) for each in Journal(books.database).events())
    ranked, names = enumerate(books.status().peers, 1), [each.name for each in fields(PeerStatus)]
    return ["rank", *names], ([rank, *(getattr(peer, name) for name in names)] for rank, peer in ranked)


def _cell(value: object) -> str:
    """All text is quoted, since some spreadsheets also split at semicolons. The csv module would quote None too."""
    text = " ".join(value) if isinstance(value, list) else value
    if not isinstance(text, str):
        return "" if text is None else str(text)
    return '"' + "'" * bool(_FORMULA.match(text)) + text.replace('"', '""') + '"'
