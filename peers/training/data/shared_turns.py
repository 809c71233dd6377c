"""Deduplicates chats that begin with the same turns, as when a file repeats a conversation with each new turn.

An answer is identified by a hash of itself and all that precedes it. It is learnt in one of the chats that have it, and
all of them are on one side of the held-out split. An opening that many chats share is a greeting or few-shot examples:
it is learnt in each, and does not tie them to one side.
"""

import hashlib
from array import array
from collections.abc import Iterable

import numpy as np

from swarmpulse.peers.training.data.chats import Chat, Message

_MOST_BRANCHES = 8


class SharedTurns:
    """An index of which chat learns each shared answer. It keeps a few numbers per answer that is not a chat's last."""

    def __init__(self, chats: Iterable[Chat], validation: Iterable[Chat]) -> None:
        held_out = [list(_hashes(chat).values()) for chat in validation]
        self._held_out = {answer for answers in held_out for answer in answers}
        self._held_out_last = {answers[-1] for answers in held_out}
        self._common: set[int] = set()
        entries = array("q")
        for chat in chats:
            hashes = _hashes(chat)
            *inner, last = hashes
            claims = set() if self.is_in_validation(chat) else set(chat.answers)
            # Templates keep the reasoning of the last answer only, so that chat has the first claim to it.
            for place in [*inner, last] if _has_reasoning(chat.messages[last]) else inner:
                entries.extend((hashes[place], hashes[last], place in claims))
        answers, chats_of, is_learnt = np.frombuffer(entries, np.int64).reshape(-1, 3).T
        is_inner = answers != chats_of
        is_continued = np.isin(chats_of, answers[is_inner])
        branches = np.unique(np.stack([answers, chats_of])[:, is_inner & ~is_continued], axis=1)
        openings, counts = np.unique(branches[0], return_counts=True)
        self._common = set(openings[counts > _MOST_BRANCHES].tolist())
        order = np.lexsort((chats_of, is_continued, is_inner, answers))
        order = order[is_learnt[order] == 1]
        self._answers, first = np.unique(answers[order], return_index=True)
        self._learnt_in = chats_of[order[first]]

    def group_of(self, chat: Chat) -> int:
        """A key that is equal for all chats that must be on the same side of the held-out split."""
        hashes = list(_hashes(chat).values())
        return next((each for each in hashes if each not in self._common), hashes[-1])

    def is_in_validation(self, chat: Chat) -> bool:
        """Whether the chat is the start of a validation chat, or continues one."""
        if not self._held_out:
            return False
        *inner, last = _hashes(chat).values()
        return last in self._held_out or any(each in self._held_out_last and each not in self._common for each in inner)

    def without_repeats(self, chat: Chat) -> Chat | None:
        """The chat with only the answers that no other chat has a better claim to, or None if none is left."""
        if not len(self._answers):
            return chat
        hashes = _hashes(chat)
        last = chat.answers[-1]
        answers = [
            place
            for place in chat.answers
            if self._owner(hashes[place]) in (None, hashes[last]) or (place != last and hashes[place] in self._common)
        ]
        if last not in answers and all(hashes[place] in self._common for place in answers):
            return None
        return chat._replace(messages=chat.messages[: answers[-1] + 1], answers=answers)

    def _owner(self, answer: int) -> int | None:
        at = int(self._answers.searchsorted(answer))
        return int(self._learnt_in[at]) if at < len(self._answers) and self._answers[at] == answer else None


def _hashes(chat: Chat) -> dict[int, int]:
    """A hash of the chat up to each assistant message, by index. It omits reasoning, as later rows often do."""
    so_far = hashlib.blake2b(ascii(chat.tools).encode(), digest_size=8)
    hashes = {}
    for place, message in enumerate(chat.messages):
        said = message["content"].rpartition("</think>")[2].strip()
        so_far.update(f"{message['role']!a}{message.get('tool_calls')!a}{len(said)}:".encode() + said.encode())
        if message["role"] == "assistant":
            hashes[place] = int.from_bytes(so_far.digest(), signed=True)
    return hashes


def _has_reasoning(answer: Message) -> bool:
    return "reasoning" in answer or "</think>" in answer["content"]
