"""The layout of a chain's folder, and which blobs belong to a step, a snapshot or the model."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from swarmpulse.schemas.chain import ModelInfo, Snapshot, Step
from swarmpulse.schemas.stored import ChainHead
from swarmpulse.swarm.protocol.blobs import BlobStore, MissingBlob
from swarmpulse.swarm.protocol.records import encode
from swarmpulse.swarm.rounds.chain.catch_up import Link, read_link
from swarmpulse.swarm.rounds.dealing.shards import shard_digests
from swarmpulse.swarm.runtime.errors import ConfigError
from swarmpulse.swarm.runtime.files import NewerFormat, load_stored, write_atomically

HEAD_FILE = "head.json"

DAMAGED_FOLDER = "damaged"


class StepsDamaged(ConfigError):
    """The newest step cannot be rebuilt, because files are missing or damaged."""


def blobs_in(folder: Path) -> BlobStore:
    return BlobStore(folder / "blobs", folder / DAMAGED_FOLDER)


def stored_head(folder: Path) -> Step | None:
    if not (folder / HEAD_FILE).exists():
        return None
    with noticing_damage():
        step = read_link(blobs_in(folder), load_stored(folder / HEAD_FILE, ChainHead).head).step
        blobs_in(folder).get(step.model)
    return step


def write_head(folder: Path, head: str, snapshots: Iterable[str]) -> None:
    write_atomically(folder / HEAD_FILE, encode(ChainHead(head=head, snapshots=list(snapshots))))


@contextmanager
def noticing_damage() -> Iterator[None]:
    try:
        yield
    except NewerFormat:
        raise
    except (MissingBlob, ConfigError) as error:
        raise StepsDamaged(str(error)) from None


def first_kept_step(folder: Path) -> int:
    """The step of the oldest snapshot. `Chain.load` can rebuild any step from there to the head."""
    with noticing_damage():
        return blobs_in(folder).get_message(load_stored(folder / HEAD_FILE, ChainHead).snapshots[0], Snapshot).step


def blobs_of_step(link: Link) -> Iterator[str]:
    yield link.digest
    for payload in filter(None, [link.step.change, link.step.buffers, link.step.credit, link.step.returned]):
        yield from payload.parts


def blobs_of_model(digest: str, info: ModelInfo) -> Iterator[str]:
    yield digest
    corpus = info.start and info.start.corpus
    for payload in info.constants, *info.files.values(), corpus and corpus.shards, corpus and corpus.held_out:
        yield from payload.parts if payload else ()


def shards_of(store: BlobStore, info: ModelInfo) -> list[str]:
    """The digests of the data shards. The `blobs_of_model` must be in the store already."""
    return shard_digests(store, info.start.corpus) if info.start and info.start.corpus else []


def blobs_of_snapshot(digest: str, snapshot: Snapshot) -> list[str]:
    return [digest, *snapshot.weights.parts, *snapshot.credit.parts]


def links_back_to(store: BlobStore, digest: str | None, first_step: int) -> Iterator[Link]:
    while digest is not None and (link := read_link(store, digest)).step.step >= first_step:
        yield link
        digest = link.step.parent if link.step.step > first_step else None
