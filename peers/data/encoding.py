"""From documents to sequences of one length. Text is packed. A chat has a sequence to itself."""

import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from tokenizers import Encoding
from transformers import PreTrainedTokenizerFast

from swarmpulse.peers.data.documents import Skipped
from swarmpulse.peers.data.formats import Text
from swarmpulse.peers.data.rows import Chat, Document, Skip
from swarmpulse.peers.training.tokenizer import PLAIN_TEMPLATE
from swarmpulse.swarm.sync.sparse.shards import PADDING, Sequences

_BEGIN, _END, _AGAIN = _MARKS = "\ufdd0", "\ufdd1", "\ufdd2"  # Unicode keeps them out of all text, for uses like this
_ANSWER = re.compile(rf"((?:{_BEGIN}|(?:<think>\s*)?{_AGAIN})[^{_BEGIN}{_END}]*){_END}")
_AFTER_THINK_TAG = re.compile(r"(</?think>\s*)(?=\S)(?!</think>)")
_TEXT_AT_ONCE = 2**20
_LEAST_PIECE = 4096
_CLOSING_TOKENS = 3


class Piece(NamedTuple):
    """Text as the model will read it: a chat, a short document, or a part of a long one."""

    text: str
    answers: tuple[tuple[int, int], ...] = ()
    """In a chat, the characters that are learnt."""
    is_first: bool = True
    is_last: bool = True


class Encoder:
    """It gives a tokenizer that has no chat template a plain one, at the first chat."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast, length: int, skipped: Skipped) -> None:
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "true")  # or it warns at each fork; no child of ours uses it
        self.length = length
        self.tokens = self.longest = self.chats = self.cut_chats = self.chats_without_room = 0
        self.has_chats = False
        self._tokenizer = tokenizer
        self._skipped = skipped
        self._special = {number for number, each in tokenizer.added_tokens_decoder.items() if each.special}
        self._opening = [each for each in tokenizer("").input_ids[:1] if each == tokenizer.bos_token_id]
        self._closing = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]

    def pieces(self, documents: Iterable[Document]) -> Iterator[Piece]:
        is_first = True
        for document in documents:
            if isinstance(document, Text):
                yield from self._cut(document, is_first)
                is_first = document.is_last
                continue
            try:
                yield self._render(document)
            except Skip as skip:
                self._skipped.add(str(skip))

    def sequences(self, pieces: Iterable[Piece], skip: int = 0, at_once: int = _TEXT_AT_ONCE) -> Iterator[Sequences]:
        """From about `at_once` characters at a time, which all cores share. `skip` shifts the cuts in text."""
        rest = np.zeros(0, np.int32)
        for group in in_groups(pieces, at_once):
            chats = self._chats([each for each in group if each.answers])
            rest = np.concatenate([rest, *self._texts([each for each in group if not each.answers])])
            rest, skip = rest[skip:], max(0, skip - len(rest))
            whole = len(rest) - len(rest) % self.length
            self.longest = self.length if whole else self.longest
            yield np.concatenate([rest[:whole].reshape(-1, self.length), chats])
            rest = rest[whole:]
        if len(rest) > 1:
            yield self._padded([rest])

    def _cut(self, document: Text, is_first: bool) -> Iterator[Piece]:
        """Before a line's or a word's end where there is one, so that the tokens are those of the whole."""
        text = document.text
        size = max(_LEAST_PIECE, 32 * self.length)
        start = 0
        while start < len(text):
            stop = start + size
            if stop < len(text):
                ends = (text.rfind(gap, start + size // 2, stop) for gap in "\n ")
                stop = next((end for end in ends if end > 0), stop)
            yield Piece(text[start:stop], (), is_first and not start, document.is_last and stop >= len(text))
            start = stop

    def _render(self, chat: Chat) -> Piece:
        """Few templates say where the answers are, so those are marked for the time of rendering."""
        self.has_chats = True
        self._tokenizer.chat_template = self._tokenizer.chat_template or PLAIN_TEMPLATE
        messages = [each | {"content": _unmarked(each["content"])} for each in chat.messages]
        for place in chat.answers:
            messages[place]["content"] = _marked(messages[place]["content"])
        try:
            marked = str(self._tokenizer.apply_chat_template(messages, tokenize=False))
        except Exception:  # a template raises what its author chose, as when roles do not alternate
            raise Skip("refused by the model's chat template") from None
        text = ""
        answers = []
        for number, part in enumerate(map(_unmarked, _ANSWER.split(marked))):
            if number % 2:
                answers.append((len(text), len(text) + len(part)))
            text += part
        if not answers or len(answers) != marked.count(_END):
            raise Skip("refused by the model's chat template")
        return Piece(text, tuple(answers))

    def _texts(self, pieces: list[Piece]) -> list[Sequences]:
        encodings = self._tokenizer.backend_tokenizer.encode_batch_fast(
            [each.text for each in pieces], add_special_tokens=False
        )
        rows = [
            np.array(self._opening * piece.is_first + encoding.ids + self._closing * piece.is_last, np.int32)
            for piece, encoding in zip(pieces, encodings, strict=True)
        ]
        self.tokens += sum(map(len, rows))
        return rows

    def _chats(self, pieces: list[Piece]) -> Sequences:
        encodings = self._tokenizer.backend_tokenizer.encode_batch(
            [each.text for each in pieces], add_special_tokens=False
        )
        rows = list(map(self._masked, pieces, encodings))
        self.tokens += sum(map(len, rows))
        kept = [row for row in rows if (row[1 : self.length] >= 0).any()]
        self.chats += len(rows)
        self.chats_without_room += len(rows) - len(kept)
        self.cut_chats += sum(bool((row[self.length :] >= 0).any()) for row in kept)
        return self._padded([row[: self.length] for row in kept])

    def _masked(self, piece: Piece, encoding: Encoding) -> Sequences:
        """An answer is learnt with the token that ends its turn, or the model would never stop."""
        ids = np.array(encoding.ids, np.int32)
        starts, stops = np.array(encoding.offsets).reshape(-1, 2).T
        learnt = np.zeros(len(ids), bool)
        for start, stop in piece.answers:
            first, after = int((stops <= start).sum()), int((starts < stop).sum())
            space = len(piece.text[stop:]) - len(piece.text[stop:].lstrip())
            reach = min(len(ids), int((starts < stop + space).sum()) + _CLOSING_TOKENS)
            ends = (at + 1 for at in range(after, reach) if ids[at] in self._special)
            learnt[first : next(ends, after + 1)] = True
        return np.where(learnt, ids, ~ids)

    def _padded(self, rows: list[Sequences]) -> Sequences:
        padded = np.full((len(rows), self.length), PADDING, np.int32)
        for place, row in zip(padded, rows, strict=True):
            place[: len(row)] = row
            self.longest = max(self.longest, len(row))
        return padded


def _marked(content: str) -> str:
    """Inside any white space, which templates trim. Those of reasoning models keep only what follows a think tag."""
    answer = content.strip()
    return content.replace(answer, _BEGIN + _AFTER_THINK_TAG.sub(rf"\1{_AGAIN}", answer) + _END, 1)


def _unmarked(text: str) -> str:
    for mark in _MARKS:
        text = text.replace(mark, "")
    return text


def in_groups(pieces: Iterable[Piece], characters: int) -> Iterator[list[Piece]]:
    """Each piece counts as some length, since a short chat takes a whole sequence."""
    group: list[Piece] = []
    size = 0
    for piece in pieces:
        group.append(piece)
        size += max(len(piece.text), _LEAST_PIECE // 4)
        if size >= characters:
            yield group
            group = []
            size = 0
    if group:
        yield group
