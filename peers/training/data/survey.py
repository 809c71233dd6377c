"""Measures a task's data without storing it. All of it is read, but of large data only a sample is tokenized."""

import itertools
import random
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from swarmpulse.peers.training.data.encoding import TEXT_AT_ONCE, Piece, TextSpan, in_groups
from swarmpulse.peers.training.data.file_report import describe_files
from swarmpulse.peers.training.data.reading import DataReader

_SAMPLE = 2**23  # characters. After each further such amount, half as many pieces are taken
_PIECES_OF_A_STREAM = 100


class DataSummary(NamedTuple):
    """The size of the data, held-out part included, and an example. Of a stream, only the start is counted."""

    documents: int
    held_out_documents: int
    tokens: int
    sequences: int
    held_out_sequences: int
    is_exact: bool
    stored_bytes: int
    skipped: dict[str, int]
    dropped: dict[str, int]
    row_types: dict[str, dict[str, int]]
    files: list[str]
    example: list[TextSpan]


class Lengths(NamedTuple):
    """The training data's size in tokens: the number of chats of each length, and the total of plain text."""

    chats: Counter[int]
    text: int


def survey(reading: DataReader, *, is_endless: bool) -> DataSummary:
    encoder = reading.encoder
    pieces = itertools.islice(reading.pieces_of_a_stream(), _PIECES_OF_A_STREAM) if is_endless else reading.pieces()
    tokens = sequences = stored = without_room = 0
    example: list[TextSpan] = []
    is_exact = not is_endless
    for weight, sample in itertools.groupby(_subsampled(pieces, _SAMPLE), key=lambda each: each[0]):
        tokens_before, without_room_before = encoder.tokens, encoder.chats_without_room
        for rows in encoder.samples(piece for _, piece in sample):
            sequences += weight * len(rows)
            stored += weight * len(encoder.pack(rows))
            example = example or (encoder.text_spans(rows[0]) if len(rows) else [])
        tokens += weight * (encoder.tokens - tokens_before)
        without_room += weight * (encoder.chats_without_room - without_room_before)
        is_exact &= weight == 1
    if not sequences:
        raise reading.nothing_fits()
    tokens_before, without_room_before = encoder.tokens, encoder.chats_without_room
    held_out = reading.held_out_sequences()
    held_out_without_room = encoder.chats_without_room - without_room_before
    without_room += held_out_without_room
    reading.warn_of_omissions(is_sample=not is_exact)
    findings = reading.findings
    return DataSummary(
        documents=reading.documents - without_room,
        held_out_documents=reading.held_out.documents - held_out_without_room,
        tokens=tokens + encoder.tokens - tokens_before,
        sequences=sequences + len(held_out),
        held_out_sequences=len(held_out),
        is_exact=is_exact,
        stored_bytes=stored,
        skipped=dict(findings.skipped.counts + Counter({"without room for an answer": without_room})),
        dropped=dict(findings.dropped.counts),
        row_types={name: dict(types) for name, types in findings.row_types.items()},
        files=describe_files(findings, reading.files),
        example=example,
    )


def measure(reading: DataReader) -> Lengths:
    """The token lengths of the training data, from which a sequence length can be chosen."""
    chats: Counter[int] = Counter()
    text = 0
    for weight, sample in itertools.groupby(_subsampled(reading.pieces(), _SAMPLE // 4), key=lambda each: each[0]):
        for pieces in in_groups((piece for _, piece in sample), TEXT_AT_ONCE):
            for piece, length in zip(pieces, reading.encoder.lengths(pieces), strict=True):
                if piece.answers:
                    chats[length] += weight
                else:
                    text += weight * length
    reading.warn_of_omissions()
    return Lengths(chats, text)


def _subsampled(pieces: Iterator[Piece], sample: int) -> Iterator[tuple[int, Piece]]:
    """A random sample that gets sparser as it goes: each piece with the number of pieces that it stands for."""
    taken = 0
    rng = random.Random(0)
    for piece in pieces:
        weight = 2 ** (taken // sample)
        if rng.randrange(weight) == 0:
            taken += len(piece.text)
            yield weight, piece
