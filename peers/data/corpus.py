"""Reading a run's data once, into the shards that its coordinator deals out."""

import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from loguru import logger
from transformers import PreTrainedTokenizerFast

from swarmpulse.peers.data.documents import Skipped, documents_in, read_documents
from swarmpulse.peers.data.encoding import Encoder, Piece
from swarmpulse.peers.data.formats import Text
from swarmpulse.peers.data.held_out import HeldOutPieces
from swarmpulse.peers.data.hub_dataset import HubDataset
from swarmpulse.peers.data.rows import Document
from swarmpulse.schemas.chain import Corpus
from swarmpulse.schemas.task import Task
from swarmpulse.swarm.protocol.blobs import BlobStore
from swarmpulse.swarm.runtime.errors import ConfigError
from swarmpulse.swarm.runtime.progress_bar import LOG_PERIOD
from swarmpulse.swarm.sync.sparse.shards import SHARD_TOKENS, Sequences, pack_shard

_POOL_TOKENS = 2**23  # a shard is a random sample of so many, so that a batch mixes documents


def built_in_documents() -> Iterator[Document]:
    """The Python language reference, which every Python carries for `help()`: about 450 kB of English."""
    from pydoc_data.topics import topics

    return (Text(text, is_last=True) for text in topics.values())


class Reading:
    """One pass over a task's data, and what it has found. It raises `ConfigError`."""

    def __init__(self, task: Task, files: Sequence[Path], tokenizer: PreTrainedTokenizerFast) -> None:
        self.documents = self.characters = 0
        self.skipped = Skipped()
        self.encoder = Encoder(tokenizer, task.sequence_length, self.skipped)
        self.dataset = HubDataset(task.data) if task.data.source == "dataset" else None
        self._task = task
        self._files = files

    def pieces(self) -> Iterator[Piece]:
        told_at = time.monotonic()
        for piece in self.encoder.pieces(self._documents()):
            self.documents += piece.is_first
            self.characters += len(piece.text)
            yield piece
            if time.monotonic() - told_at > LOG_PERIOD:
                told_at = time.monotonic()
                logger.info(
                    "Read {:,} million characters so far, up to {}.", self.characters // 10**6, self.skipped.place
                )
        if not self.documents:
            why = f" Skipped: {self.skipped}." if self.skipped.counts else ""
            raise ConfigError(f"The data holds no text.{why} Name files that do.")

    def tell_of_losses(self, *, is_sample: bool = False) -> None:
        """`is_sample` says that the encoder has not had each chat once."""
        encoder = self.encoder
        if self.skipped.counts:
            logger.warning("Skipped {:,} rows: {}.", self.skipped.counts.total(), self.skipped)
        if encoder.cut_chats or encoder.chats_without_room:
            cut, without_room = (
                f"about {100 * count / encoder.chats:.3g}% of the chats" if is_sample else f"{count:,} chats"
                for count in (encoder.cut_chats, encoder.chats_without_room)
            )
            logger.warning(
                "task.sequence_length, {}, cuts the answers of {} short, and leaves {} with none, which are "
                "skipped. Raise it to keep them whole.",
                encoder.length,
                cut,
                without_room,
            )

    def nothing_fits(self) -> ConfigError:
        return ConfigError(
            f"No sequence of {self.encoder.length} tokens has anything to learn. Raise task.sequence_length until the "
            "answers fit, or use a tokenizer that suits the text."
        )

    def _documents(self) -> Iterator[Document]:
        choice = self._task.data
        if self.dataset is not None:
            return documents_in(self.dataset.rows(), str(choice.name), choice.text_field, self.skipped)
        if choice.source == "builtin":
            return built_in_documents()
        return read_documents(self._files, choice.text_field, self.skipped)


def prepare_corpus(reading: Reading, task: Task, store: BlobStore) -> Corpus:
    encoder = reading.encoder
    held_out = HeldOutPieces(task.evaluation.samples if task.evaluation else 0, task.sequence_length)
    per_shard = max(1, SHARD_TOKENS // task.sequence_length)
    digests = bytearray()
    sequences = 0
    for shard in _shuffled_shards(encoder.sequences(held_out.others(reading.pieces())), per_shard, task.seed):
        digests += bytes.fromhex(store.put(pack_shard(shard)))
        sequences += len(shard)
    if not sequences:
        raise reading.nothing_fits()
    samples = [row for piece in held_out.pieces for rows in encoder.sequences([piece]) for row in rows]
    samples = samples[: task.evaluation.samples if task.evaluation else 0]
    reading.tell_of_losses()
    logger.info(
        "The data has {:,} documents and {:,} tokens: {:,} sequences to deal out, and {:,} held out.",
        reading.documents,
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
        held_out=store.put_payload(pack_shard(np.stack(samples))) if samples else None,
        longest=encoder.longest,
        has_chats=encoder.has_chats,
    )


def _shuffled_shards(groups: Iterable[Sequences], per_shard: int, seed: int) -> Iterator[Sequences]:
    """Only the last may be short."""
    rng = np.random.default_rng(seed)
    pool: list[Sequences] = []
    for group in groups:
        pool.append(group)
        if sum(each.size for each in pool) >= _POOL_TOKENS:
            rows = rng.permutation(np.concatenate(pool))
            whole = len(rows) - len(rows) % per_shard
            yield from (rows[start : start + per_shard] for start in range(0, whole, per_shard))
            pool = [rows[whole:].copy()]
    if pool:
        rows = rng.permutation(np.concatenate(pool))
        yield from (rows[start : start + per_shard] for start in range(0, len(rows), per_shard))
