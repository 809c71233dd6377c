"""Training data for a peer that reads its own, instead of being dealt sequences by the coordinator."""

import copy
import pickle
import random
import tempfile
from array import array
from collections.abc import Iterator
from pathlib import Path

from loguru import logger

from swarmpulse.peers.training.data.encoding import Piece, in_groups
from swarmpulse.peers.training.data.file_report import describe_files
from swarmpulse.peers.training.data.reading import DataReader
from swarmpulse.swarm.runtime.errors import ConfigError
from swarmpulse.swarm.sync.weight_sync import Sample

_POOL_TOKENS = 2**17  # sequences are drawn from a pool, so that a batch mixes documents
_BLOCK = 2**14  # characters
_MOST_EMPTY_GROUPS = 1000


class OwnData:
    """Endless shuffled sequences. Files are read once into a temporary file in `folder`, and tokenized on demand."""

    def __init__(self, reading: DataReader, folder: Path, rng: random.Random) -> None:
        self._reading = reading
        length = reading.encoder.length
        self._rng = rng
        if reading.dataset is not None:
            pieces = reading.pieces_of_a_stream(reading.dataset.sample_for_ever(rng))
        else:
            pieces = _shuffled_for_ever(reading.pieces(), folder, rng)
        self._rows = self._rows_of(reading.encoder.samples(pieces, rng.randrange(length), _BLOCK))
        self._pool = [next(self._rows) for _ in range(max(1, _POOL_TOKENS // length))]
        for line in describe_files(reading.findings, reading.files):
            logger.info("{}", line)
        reading.warn_of_omissions(is_sample=True)

    def take(self, size: int) -> list[Sample]:
        batch = []
        for _ in range(size):
            place = self._rng.randrange(len(self._pool))
            batch.append(self._pool[place])
            self._pool[place] = next(self._rows)
        return batch

    def _rows_of(self, groups: Iterator[list[Sample]]) -> Iterator[Sample]:
        empty = 0
        for group in groups:
            empty = 0 if len(group) else empty + 1
            if empty > _MOST_EMPTY_GROUPS:
                raise self._reading.nothing_fits()
            yield from map(copy.copy, group)  # a sample can be a view, which keeps its whole group in memory


def _shuffled_for_ever(pieces: Iterator[Piece], folder: Path, rng: random.Random) -> Iterator[Piece]:
    with tempfile.TemporaryFile(dir=folder) as file:
        offsets = array("q")
        try:
            for block in in_groups(pieces, _BLOCK):
                offsets.append(file.tell())
                pickle.dump(block, file)
            file.flush()
        except OSError as error:
            raise ConfigError(
                f"Cannot keep a copy of the data in {folder}: {error.strerror}. Free some space."
            ) from None
        while True:
            rng.shuffle(offsets)
            for offset in offsets:
                file.seek(offset)
                block = pickle.load(file)
                yield from rng.sample(block, len(block))
