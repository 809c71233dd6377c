"""Sequences of tokens as they are stored and sent: rows of little-endian int32, compressed with zlib.

A token that the model learns to predict is its id. One that it only reads is the id with all bits flipped.
"""

import zlib

import numpy as np
from numpy.typing import NDArray

from swarmpulse.schemas.chain import Corpus
from swarmpulse.swarm.protocol.blobs import BlobStore
from swarmpulse.swarm.runtime.errors import SwarmpulseError

Sequences = NDArray[np.int32]

PADDING = -(2**31)
SHARD_TOKENS = 2**15  # about 60 kB, so a slow peer fetches little that it does not use
_MOST_BYTES = 2**30


def pack_shard(sequences: Sequences) -> bytes:
    return zlib.compress(sequences.astype("<i4").tobytes(), 1)


def unpack_shard(content: bytes, length: int) -> Sequences:
    try:
        return np.frombuffer(zlib.decompressobj().decompress(content, _MOST_BYTES), "<i4").reshape(-1, length)
    except (zlib.error, ValueError):
        raise SwarmpulseError("The run's data cannot be read. Upgrade swarmpulse.") from None


def shard_digests(store: BlobStore, corpus: Corpus) -> list[str]:
    listed = store.get_payload(corpus.shards)
    return [listed[start : start + 32].hex() for start in range(0, len(listed), 32)]
