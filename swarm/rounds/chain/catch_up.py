"""Plans the cheapest download from the weights that a node holds to a coordinator's newest step, its head."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from swarmpulse.schemas.chain import ModelInfo, Payload, Snapshot, Step
from swarmpulse.schemas.rounds import Head
from swarmpulse.swarm.network.blob_fetcher import BlobFetcher
from swarmpulse.swarm.protocol.blobs import BlobStore, MissingBlob
from swarmpulse.swarm.protocol.documents import verify_document
from swarmpulse.swarm.protocol.records import Rejected
from swarmpulse.swarm.runtime.errors import SwarmpulseError

LONGEST_REPLAY = 64


class Link(NamedTuple):
    """A step, and the digest by which the chain names it."""

    digest: str
    step: Step


class Route(NamedTuple):
    """How to catch up: load the snapshot of `start` (None if the node has those weights), then apply `steps`."""

    start: Link
    snapshot: Snapshot | None
    steps: list[Link]

    @property
    def end(self) -> Link:
        return self.steps[-1] if self.steps else self.start

    def payloads(self) -> Iterator[Payload]:
        """The payloads that a peer must download to follow this route."""
        if self.snapshot is not None:
            yield self.snapshot.weights
        yield from (link.step.change for link in self.steps if link.step.change is not None)
        yield self.end.step.buffers


def read_link(store: BlobStore, digest: str) -> Link:
    """Read a step, whoever signed it: a coordinator has vouched for the head, and each step names its parent's hash."""
    try:
        return Link(digest, verify_document(store.get(digest), Step)[1])
    except Rejected as error:
        raise SwarmpulseError(f"A step of this run cannot be read ({error}). Upgrade swarmpulse.") from None


def fetch_info(fetcher: BlobFetcher, origin: str, head: Head) -> ModelInfo:
    fetcher.fetch([head.digest], origin)
    digest = read_link(fetcher.store, head.digest).step.model
    fetcher.fetch([digest], origin)
    return fetcher.store.get_message(digest, ModelInfo)


def find_route(fetcher: BlobFetcher, origin: str, head: Head, size: int, is_ours: Callable[[Link], bool]) -> Route:
    """Walk back from the head until a step `is_ours`, or replaying would cost more than a snapshot of `size` values."""
    links: list[Link] = []
    spare_bytes = 4 * size
    digest: str | None = head.digest
    while digest is not None and spare_bytes >= 0 and len(links) <= head.step - head.snapshot_step + LONGEST_REPLAY:
        try:
            fetcher.fetch([digest], origin)
        except MissingBlob:
            if len(links) <= head.step - head.snapshot_step:
                raise
            break  # it has been pruned
        link = read_link(fetcher.store, digest)
        if is_ours(link):
            return Route(link, None, links[::-1])
        if link.step.step <= head.snapshot_step and link.step.change is not None:
            spare_bytes -= link.step.change.size
        links.append(link)
        digest = link.step.parent
    fetcher.fetch([head.snapshot], origin)
    start, *steps = links[head.step - head.snapshot_step :: -1]
    return Route(start, fetcher.store.get_message(head.snapshot, Snapshot), steps)
