"""From documents to pieces of text, which an objective's encoder turns into samples."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from tokenizers import Encoding
from transformers import PreTrainedTokenizerFast

from swarmpulse.peers.training.data.chats import Chat
from swarmpulse.peers.training.data.findings import Findings, Skip
from swarmpulse.peers.training.data.formats import Text
from swarmpulse.peers.training.data.rendering import render
from swarmpulse.peers.training.data.rows import Document
from swarmpulse.peers.training.models.chat_template import ChatTemplate
from swarmpulse.peers.training.models.tokenizer import with_a_template
from swarmpulse.swarm.sync.weight_sync import Sample

TEXT_AT_ONCE = 2**20
_LEAST_PIECE = 4096
_CHARACTERS_A_TOKEN = 32  # an upper bound on the average over a whole sequence


class Piece(NamedTuple):
    """Text as the model will read it: a chat, a short document, or a part of a long one."""

    text: str
    answers: tuple[tuple[int, int], ...] = ()
    """In a chat, the (start, stop) character spans that the model learns."""
    is_first: bool = True
    is_last: bool = True
    group: int | None = None
    """Chats of one group are held out together or not at all."""


class TextSpan(NamedTuple):
    """A span of a decoded sample that is either all learnt or all context."""

    text: str
    is_learnt: bool


Tokenized = list[tuple[Piece, Encoding]]


class Encoder(ABC):
    """Renders and cuts documents, and counts what it makes. Each objective has a subclass, which makes the samples.

    A tokenizer that has no chat template gets a plain one, at the first chat.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerFast, length: int, vocabulary: int, findings: Findings) -> None:
        """`vocabulary` is the size of the model's embedding table, which may lack the tokenizer's last tokens."""
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "true")  # or it warns at each fork; no child of ours uses it
        self.length = length
        self.tokens = self.longest = self.chats = self.cut_chats = self.chats_without_room = 0
        self.has_chats = False
        self.tokenizer = tokenizer
        self._findings = findings
        self._piece_size = max(_LEAST_PIECE, _CHARACTERS_A_TOKEN * length)
        added = tokenizer.added_tokens_decoder
        self._unembedded = [each.content for number, each in added.items() if number >= vocabulary]

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(with_a_template(self.tokenizer))

    def pieces(self, documents: Iterable[tuple[Document, int | None]]) -> Iterator[Piece]:
        """Cuts texts and renders chats into pieces. Each document is paired with its `Piece.group`."""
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

    def can_render(self, chat: Chat) -> bool:
        try:
            self._embeddable(render(self.template, chat, self._piece_size).text)
        except Skip:
            return False
        return True

    def lengths(self, pieces: list[Piece]) -> list[int]:
        """Each piece's length in tokens."""
        return [len(encoding) for _, encoding in self._tokenized(pieces)]

    @abstractmethod
    def samples(self, pieces: Iterable[Piece], skip: int = 0, at_once: int = TEXT_AT_ONCE) -> Iterator[list[Sample]]:
        """Yields samples for about `at_once` characters at a time, on all cores. `skip` drops text's first tokens."""

    @abstractmethod
    def pack(self, samples: Sequence[Sample]) -> bytes:
        """The samples as a shard, which the objective's `unpack` reads."""

    @abstractmethod
    def text_spans(self, sample: Sample) -> list[TextSpan]:
        """A sample as the model will read it, for people to look at."""

    def _cut(self, document: Text, is_first: bool) -> Iterator[Piece]:
        """Splits a text into pieces, before a newline or a space if possible, so that it tokenizes as if whole."""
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
        """Pairs each piece with its encoding. Token offsets are slow to compute, and only chats need them."""
        backend = self.tokenizer.backend_tokenizer
        encode = backend.encode_batch if any(each.answers for each in pieces) else backend.encode_batch_fast
        return list(zip(pieces, encode([each.text for each in pieces], add_special_tokens=False), strict=True))


def in_groups(pieces: Iterable[Piece], characters: int) -> Iterator[list[Piece]]:
    """The pieces in lists of about `characters`. A short one counts for more, as a chat takes a whole sequence."""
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
