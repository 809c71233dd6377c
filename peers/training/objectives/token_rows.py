"""Samples as rows of `sequence_length` tokens. Text is packed into them, and a chat has a row to itself.

A token that the model learns to predict is its id. One that it only reads is the id with all bits flipped. A shard is
such rows as little-endian int32, compressed with zlib.
"""

import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray
from tokenizers import Encoding
from transformers import PreTrainedTokenizerFast

from swarmpulse.peers.training.data.encoding import TEXT_AT_ONCE, Encoder, Piece, TextSpan, Tokenized, in_groups
from swarmpulse.peers.training.data.findings import Findings
from swarmpulse.peers.training.models.tokenizer import opening_tokens
from swarmpulse.swarm.runtime.errors import SwarmpulseError

Row = NDArray[np.int32]

PADDING = -(2**31)
_CLOSING_TOKENS = 3
_LARGEST_SHARD = 2**30  # bytes


def pack_rows(rows: Sequence[Row]) -> bytes:
    return zlib.compress(np.asarray(rows, "<i4").tobytes(), 1)


def unpack_rows(shard: bytes, length: int) -> list[Row]:
    try:
        return list(np.frombuffer(zlib.decompressobj().decompress(shard, _LARGEST_SHARD), "<i4").reshape(-1, length))
    except (zlib.error, ValueError):
        raise SwarmpulseError("The run's data cannot be read. Upgrade swarmpulse.") from None


class RowEncoder(Encoder):
    """Encodes text and chats as token rows. In a chat, only the answers' tokens are marked as targets."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast, length: int, vocabulary: int, findings: Findings) -> None:
        super().__init__(tokenizer, length, vocabulary, findings)
        self._special = {number for number, each in tokenizer.added_tokens_decoder.items() if each.special}
        self._opening = opening_tokens(tokenizer)
        self._closing = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        self._end_of_text = tokenizer.eos_token or ""

    def samples(self, pieces: Iterable[Piece], skip: int = 0, at_once: int = TEXT_AT_ONCE) -> Iterator[list[Row]]:
        rest = np.zeros(0, np.int32)
        for group in _prefetched(self._tokenized, in_groups(pieces, at_once)):
            chats = self._chats([each for each in group if each[0].answers])
            rest = np.concatenate([rest, *self._texts([each for each in group if not each[0].answers])])
            rest, skip = rest[skip:], max(0, skip - len(rest))
            whole = len(rest) - len(rest) % self.length
            self.longest = self.length if whole else self.longest
            yield [*rest[:whole].reshape(-1, self.length), *chats]
            rest = rest[whole:]
        if len(rest) > 1:
            yield list(self._padded([rest]))

    def pack(self, samples: Sequence[Row]) -> bytes:
        return pack_rows(samples)

    def text_spans(self, sample: Row) -> list[TextSpan]:
        """A row as text. Each stretch is decoded with all before it, as a token's text depends on its neighbours."""
        row = sample[sample != PADDING]
        ids = np.where(row >= 0, row, ~row).tolist()
        text_spans = []
        count = done = 0
        for is_learnt, tokens in itertools.groupby(row >= 0):
            count += len(list(tokens))
            text = self.tokenizer.backend_tokenizer.decode(ids[:count], skip_special_tokens=False)
            text_spans.append(TextSpan(text[done:], bool(is_learnt)))
            done = len(text)
        return text_spans

    def _texts(self, texts: Tokenized) -> list[Row]:
        """The token ids of plain texts, with BOS and EOS added unless a template has already written them."""
        rows = []
        for piece, encoding in texts:
            ids = encoding.ids
            opens = piece.is_first and ids[:1] != self._opening
            closes = piece.is_last and not piece.text.rstrip().endswith(self._end_of_text)
            rows.append(np.array(self._opening * opens + ids + self._closing * closes, np.int32))
        self.tokens += sum(map(len, rows))
        return rows

    def _chats(self, chats: Tokenized) -> NDArray[np.int32]:
        rows = [(piece, self._masked(piece, encoding)) for piece, encoding in chats]
        self.tokens += sum(len(row) for _, row in rows)
        kept = [(piece, row) for piece, row in rows if (row[1 : self.length] >= 0).any()]
        self.chats += len(rows)
        self.chats_without_room += len(rows) - len(kept)
        for piece, row in kept:
            self.cut_chats += piece.answers[-1][1] > len(piece.text) or bool((row[self.length :] >= 0).any())
        return self._padded([row[: self.length] for _, row in kept])

    def _masked(self, piece: Piece, encoding: Encoding) -> Row:
        """A chat's ids, flipped outside its answers. An answer includes its end token, or the model would not stop."""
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

    def _padded(self, rows: list[Row]) -> NDArray[np.int32]:
        padded = np.full((len(rows), self.length), PADDING, np.int32)
        for place, row in zip(padded, rows, strict=True):
            place[: len(row)] = row
            self.longest = max(self.longest, len(row))
        return padded


def _prefetched(tokenize: Callable[[list[Piece]], Tokenized], groups: Iterator[list[Piece]]) -> Iterator[Tokenized]:
    """Tokenizes each group in a thread while the next is being read. The tokenizer releases the GIL."""
    with ThreadPoolExecutor(1, "tokenizer") as pool:
        busy = None
        for group in groups:
            done, busy = busy, pool.submit(tokenize, group)
            if done is not None:
                yield done.result()
        if busy is not None:
            yield busy.result()
