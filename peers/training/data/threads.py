"""Assembles chats from a file that has one message in each row, either in order or as trees of replies."""

import itertools
import math
from collections.abc import Iterator
from contextlib import suppress

from swarmpulse.peers.training.data import columns
from swarmpulse.peers.training.data.chats import MOST_MESSAGES
from swarmpulse.peers.training.data.columns import Fields, fields_of, first_of, is_blank, is_message
from swarmpulse.peers.training.data.findings import Findings
from swarmpulse.schemas.text import printable
from swarmpulse.swarm.runtime.errors import ConfigError

_CHAT_IDS = ("chat_id", "conversation_id", "dialog_id", "dialogue_id", "thread_id", "session_id")
_PLACE = "Place"  # cannot clash with a column, since those names are lower-cased
_CHATS_REMEMBERED = 100_000


def only_messages(rows: Iterator[object], name: str, findings: Findings) -> Iterator[Fields]:
    for number, row in enumerate(rows, 1):
        findings.place = f"{name}, row {number}"
        if is_message(row) and not all(map(is_blank, (fields := fields_of(row)).values())):
            yield fields | {_PLACE: findings.place}
        else:
            findings.skip("not a message")


def chats_in_turn(rows: Iterator[Fields], name: str) -> Iterator[list[Fields]]:
    seen: set[str] = set()
    for chat_id, group in itertools.groupby(rows, lambda row: _id(row, _CHAT_IDS)):
        messages = list(itertools.islice(group, MOST_MESSAGES + 1))
        if len(messages) > MOST_MESSAGES:
            problem = f"has over {MOST_MESSAGES:,} messages in one chat. Tell chats apart with a column chat_id."
            raise ConfigError(printable(f"{name} {problem}"))
        if chat_id in seen:
            raise ConfigError(printable(f"In {name}, the rows of chat {chat_id:.40} are apart. Sort them by chat."))
        if len(seen) < _CHATS_REMEMBERED:
            seen.add(chat_id)
        yield messages


def chats_of_trees(rows: Iterator[Fields], findings: Findings) -> Iterator[list[Fields]]:
    """One chat for each tree, along the replies with the lowest `rank`. A tree begins at a row without a parent."""
    tree: list[Fields] = []
    ids: set[str] = set()
    for row in rows:
        parent = _id(row, columns.PARENT)
        if tree and not parent:
            yield _best_path(tree, findings)
            tree, ids = [], set()
        if (parent and parent not in ids) or len(tree) >= MOST_MESSAGES:
            raise ConfigError(
                printable(
                    f"In {row[_PLACE]}, parent_id is {parent:.40}, which is not the message_id or id of an earlier "
                    f"row of its tree. Keep each tree's rows together, {MOST_MESSAGES:,} at most, with parents first."
                )
            )
        tree.append(row)
        ids.add(_own_id(row))
    if tree:
        yield _best_path(tree, findings)


def _best_path(tree: list[Fields], findings: Findings) -> list[Fields]:
    best: dict[str, Fields] = {}
    for row in sorted(tree, key=_rank):
        if str(row.get("deleted")).lower() != "true" and str(row.get("review_result")).lower() != "false":
            best.setdefault(_id(row, columns.PARENT), row)
    path: list[Fields] = []
    while (reply := best.pop(_own_id(path[-1]) if path else "", None)) is not None:
        path.append(reply)
    taken = set(map(id, path))
    for row in (row for row in tree if id(row) not in taken):
        findings.skipped.add("replies that are not the best ranked under their parent_id", row[_PLACE])
    return path


def _rank(row: Fields) -> float:
    with suppress(KeyError, TypeError, ValueError):
        if not math.isnan(rank := float(row["rank"])):
            return rank
    return math.inf


def _own_id(row: Fields) -> str:
    return _id(row, ("message_id", "messageid", "id"))


def _id(row: Fields, names: tuple[str, ...]) -> str:
    """An id cell as text, without the ".0" that pandas adds to integers in a column that has empty cells."""
    value = first_of(row, names)
    return "" if value is None else str(value).removesuffix(".0")
