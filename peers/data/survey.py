"""What a task's data holds, without storing any. All is read, and of much data only a sample is tokenized."""

import itertools
import random
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from transformers import PreTrainedTokenizerFast

from swarmpulse.peers.data.corpus import Reading
from swarmpulse.peers.data.encoding import Piece
from swarmpulse.swarm.sync.sparse.shards import pack_shard

_SAMPLE = 2**23  # characters. After each further such amount, half as many pieces are taken
_PIECES_OF_A_STREAM = 100


class Survey(NamedTuple):
    """How much data there is, and an example. Of a stream, the amounts are unknown."""

    documents: int | None
    tokens: int | None
    sequences: int | None
    is_exact: bool
    stored_bytes: int
    skipped: dict[str, int]
    example: str
    learnt: str


def survey(reading: Reading, tokenizer: PreTrainedTokenizerFast, *, is_endless: bool) -> Survey:
    pieces = itertools.islice(reading.pieces(), _PIECES_OF_A_STREAM if is_endless else None)
    first = next(pieces)
    tokens = sequences = stored = without_room = 0
    is_exact = True
    for weight, sample in itertools.groupby(_thinned(itertools.chain([first], pieces)), key=lambda each: each[0]):
        tokens_before, without_room_before = reading.encoder.tokens, reading.encoder.chats_without_room
        for rows in reading.encoder.sequences(piece for _, piece in sample):
            sequences += weight * len(rows)
            stored += weight * len(pack_shard(rows))
        tokens += weight * (reading.encoder.tokens - tokens_before)
        without_room += weight * (reading.encoder.chats_without_room - without_room_before)
        is_exact = weight == 1
    if not sequences:
        raise reading.nothing_fits()
    reading.tell_of_losses(is_sample=is_endless or not is_exact)
    example = first.text + (tokenizer.eos_token or "") * (first.is_last and not first.answers)
    learnt = [row[row >= 0] for rows in reading.encoder.sequences([first]) for row in rows]
    return Survey(
        documents=None if is_endless else reading.documents,
        tokens=None if is_endless else tokens,
        sequences=None if is_endless else sequences,
        is_exact=is_exact,
        stored_bytes=stored,
        skipped=dict(reading.skipped.counts + Counter({"without room for an answer": without_room})),
        example=example,
        learnt="".join(str(tokenizer.decode(row.tolist())) for row in learnt) if first.answers else example,
    )


def _thinned(pieces: Iterator[Piece]) -> Iterator[tuple[int, Piece]]:
    """Each with the number of pieces that it stands for."""
    taken = 0
    rng = random.Random(0)
    for piece in pieces:
        weight = 2 ** (taken // _SAMPLE)
        if rng.randrange(weight) == 0:
            taken += len(piece.text)
            yield weight, piece
