"""Reading a run's data once, into the shards that its coordinator deals out."""

import copy
from collections.abc import Iterable, Iterator

import numpy as np
from loguru import logger

from swarmpulse.peers.training.data.file_report import describe_files
from swarmpulse.peers.training.data.reading import DataReader
from swarmpulse.schemas.chain import Corpus
from swarmpulse.schemas.task import Task
from swarmpulse.swarm.protocol.blobs import BlobStore
from swarmpulse.swarm.sync.weight_sync import Sample

SHARD_TOKENS = 2**15  # about 60 kB, so a slow peer fetches little that it does not use
_POOL_TOKENS = 2**23  # shards are drawn at random from a pool of this size, so that a batch mixes documents


def prepare_corpus(reading: DataReader, task: Task, store: BlobStore) -> Corpus:
    encoder = reading.encoder
    per_shard = max(1, SHARD_TOKENS // task.sequence_length)
    digests = bytearray()
    sequences = 0
    for shard in _shuffled_shards(encoder.samples(reading.pieces()), per_shard, task):
        digests += bytes.fromhex(store.put(encoder.pack(shard)))
        sequences += len(shard)
    if not sequences:
        raise reading.nothing_fits()
    samples = reading.held_out_sequences()
    for line in describe_files(reading.findings, reading.files):
        logger.info("{}", line)
    reading.warn_of_omissions()
    logger.info(
        "The data has {:,} documents and {:,} tokens: {:,} sequences to deal out, and {:,} held out.",
        reading.documents - encoder.chats_without_room,
        encoder.tokens,
        sequences,
        len(samples),
    )
    if task.evaluation and not samples:
        logger.warning("There is too little data to hold any out, so the run is not evaluated.")
    return Corpus(
        sequences=sequences,
        per_shard=per_shard,
        shards=store.put_payload(bytes(digests)),
        held_out=store.put_payload(encoder.pack(samples)) if samples else None,
        longest=encoder.longest,
        has_chats=encoder.has_chats,
        end_of_turn=encoder.template.end_of_turn if encoder.has_chats else None,
    )


def _shuffled_shards(groups: Iterable[list[Sample]], per_shard: int, task: Task) -> Iterator[list[Sample]]:
    """The samples, shuffled one pool at a time, in shards of `per_shard`. Only the last shard may be smaller."""
    rng = np.random.default_rng(task.seed)
    pool: list[Sample] = []
    for group in groups:
        pool += group
        if len(pool) * task.sequence_length >= _POOL_TOKENS:
            pool = [pool[each] for each in rng.permutation(len(pool))]
            whole = len(pool) - len(pool) % per_shard
            yield from (pool[start : start + per_shard] for start in range(0, whole, per_shard))
            pool = copy.deepcopy(pool[whole:])  # a sample can be a view, which keeps its whole group in memory
    pool = [pool[each] for each in rng.permutation(len(pool))]
    yield from (pool[start : start + per_shard] for start in range(0, len(pool), per_shard))
