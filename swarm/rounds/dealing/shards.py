"""The list of a run's shards. What a shard holds is up to the task's objective."""

from swarmpulse.schemas.chain import Corpus
from swarmpulse.swarm.protocol.blobs import BlobStore


def shard_digests(store: BlobStore, corpus: Corpus) -> list[str]:
    listed = store.get_payload(corpus.shards)
    return [listed[start : start + 32].hex() for start in range(0, len(listed), 32)]
