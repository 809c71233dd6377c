"""From documents to sequences of one length. Text is packed. A chat has a sequence to itself."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import NamedTuple

import numpy as np
from tokenizers import Encoding
from transformers import PreTrainedTokenizerFast

from swarmpulse.peers.training.data.chats import Chat
from swarmpulse.peers.training.data.findings import Findings, Skip
from swarmpulse.peers.training.data.formats import Text
from swarmpulse.peers.training.data.rendering import render
from swarmpulse.peers.training.data.rows import Document
from swarmpulse.peers.training.models.chat_template import ChatTemplate
from swarmpulse.peers.training.models.tokenizer import opening_tokens, with_a_template
from swarmpulse.swarm.rounds.dealing.shards import PADDING, Sequences

_TEXT_AT_ONCE = 2**20
_LEAST_PIECE = 4096
_CHARACTERS_A_TOKEN = 32  # at most, over a whole sequence
_CLOSING_TOKENS = 3


class Piece(NamedTuple):
    """Text as the model will read it: a chat, a short document, or a part of a long one."""

    text: str
    answers: tuple[tuple[int, int], ...] = ()
    """In a chat, the characters that are learnt."""
    is_first: bool = True
    is_last: bool = True
    group: int | None = None
    """Chats of one group are held out together or not at all."""


Tokenized = list[tuple[Piece, Encoding]]


class Encoder:
    """It gives a tokenizer that has no chat template a plain one, at the first chat."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast, length: int, vocabulary: int, findings: Findings) -> None:
        """`vocabulary` is the model's, which may lack the tokenizer's last tokens."""
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "true")  # or it warns at each fork; no child of ours uses it
        self.length = length
        self.tokens = self.longest = self.chats = self.cut_chats = self.chats_without_room = 0
        self.has_chats = False
        self.tokenizer = tokenizer
        self._findings = findings
        self._piece_size = max(_LEAST_PIECE, _CHARACTERS_A_TOKEN * length)
        added = tokenizer.added_tokens_decoder
        self._special = {number for number, each in added.items() if each.special}
        self._unembedded = [each.content for number, each in added.items() if number >= vocabulary]
        self._opening = opening_tokens(tokenizer)
        self._closing = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        self._end_of_text = tokenizer.eos_token or ""

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(with_a_template(self.tokenizer))

    def pieces(self, documents: Iterable[tuple[Document, int | None]]) -> Iterator[Piece]:
        """Each document comes with its group."""
        is_first = True
        for document, group in documents:
            try:
                if isinstance(document, Text):
                    begins, is_first = is_first, document.is_last
                    yield from self._cut(document, begins)
                else:
                    yield self._render(document, group)
            except Skip as skip:
                self._findings.skip(str(skip))

    def takes(self, chat: Chat) -> bool:
        try:
            self._embeddable(render(self.template, chat, self._piece_size).text)
        except Skip:
            return False
        return True

    def lengths(self, pieces: list[Piece]) -> list[int]:
        """In tokens."""
        return [len(encoding) for _, encoding in self._tokenized(pieces)]

    def sequences(self, pieces: Iterable[Piece], skip: int = 0, at_once: int = _TEXT_AT_ONCE) -> Iterator[Sequences]:
        """From about `at_once` characters at a time, which all cores share. `skip` shifts the cuts in text."""
        rest = np.zeros(0, np.int32)
        for group in _one_ahead(self._tokenized, in_groups(pieces, at_once)):
            chats = self._chats([each for each in group if each[0].answers])
            rest = np.concatenate([rest, *self._texts([each for each in group if not each[0].answers])])
            rest, skip = rest[skip:], max(0, skip - len(rest))
            whole = len(rest) - len(rest) % self.length
            self.longest = self.length if whole else self.longest
            yield np.concatenate([rest[:whole].reshape(-1, self.length), chats])
            rest = rest[whole:]
        if len(rest) > 1:
            yield self._padded([rest])

    def _cut(self, document: Text, is_first: bool) -> Iterator[Piece]:
        """Before a line's or a word's end where there is one, so that the tokens are those of the whole."""
        text = self._embeddable(document.text)
        size = self._piece_size
        start = 0
        while start < len(text):
            stop = start + size
            if stop < len(text):
                ends = (text.rfind(gap, start + size // 2, stop) for gap in "\n ")
                stop = next((end for end in ends if end > 0), stop)
            yield Piece(text[start:stop], (), is_first and not start, document.is_last and stop >= len(text))
            start = stop

    def _render(self, chat: Chat, group: int | None) -> Piece:
        self.has_chats = True
        rendered = render(self.template, chat, self._piece_size)
        text = self._embeddable(rendered.text)
        if rendered.lacks_reasoning:
            self._findings.drop("with reasoning for which the model's chat template has no place")
        return Piece(text, rendered.answers, group=group)

    def _embeddable(self, text: str) -> str:
        for token in (token for token in self._unembedded if token in text):
            raise Skip(f"with the token {token}, for which the model has no embedding")
        return text

    def _tokenized(self, pieces: list[Piece]) -> Tokenized:
        """Only chats need to know where each token lies, which takes time."""
        backend = self.tokenizer.backend_tokenizer
        encode = backend.encode_batch if any(each.answers for each in pieces) else backend.encode_batch_fast
        return list(zip(pieces, encode([each.text for each in pieces], add_special_tokens=False), strict=True))

    def _texts(self, texts: Tokenized) -> list[Sequences]:
        """Text that a template has written has its first and last tokens already."""
        rows = []
        for piece, encoding in texts:
            ids = encoding.ids
            opens = piece.is_first and ids[:1] != self._opening
            closes = piece.is_last and not piece.text.rstrip().endswith(self._end_of_text)
            rows.append(np.array(self._opening * opens + ids + self._closing * closes, np.int32))
        self.tokens += sum(map(len, rows))
        return rows

    def _chats(self, chats: Tokenized) -> Sequences:
        rows = [(piece, self._masked(piece, encoding)) for piece, encoding in chats]
        self.tokens += sum(len(row) for _, row in rows)
        kept = [(piece, row) for piece, row in rows if (row[1 : self.length] >= 0).any()]
        self.chats += len(rows)
        self.chats_without_room += len(rows) - len(kept)
        for piece, row in kept:
            self.cut_chats += piece.answers[-1][1] > len(piece.text) or bool((row[self.length :] >= 0).any())
        return self._padded([row[: self.length] for _, row in kept])

    def _masked(self, piece: Piece, encoding: Encoding) -> Sequences:
        """An answer is learnt with the token that ends its turn, or the model would never stop."""
        ids = np.array(encoding.ids, np.int32)
        starts, stops = np.fromiter(itertools.chain.from_iterable(encoding.offsets), np.int64).reshape(-1, 2).T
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


def _one_ahead(tokenize: Callable[[list[Piece]], Tokenized], groups: Iterator[list[Piece]]) -> Iterator[Tokenized]:
    """The tokenizer needs no interpreter, so it works on one group while the next is read."""
    with ThreadPoolExecutor(1, "tokenizer") as pool:
        busy = None
        for group in groups:
            done, busy = busy, pool.submit(tokenize, group)
            if done is not None:
                yield done.result()
        if busy is not None:
            yield busy.result()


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
