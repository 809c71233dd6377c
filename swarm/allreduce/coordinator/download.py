"""One download of an all-reduce run's weights into a folder."""

import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import psutil

from swarmpulse.schemas.chain import ModelCopy
from swarmpulse.schemas.report import CopyOffer
from swarmpulse.schemas.stored import WEIGHTS_FILE
from swarmpulse.swarm.allreduce.weight_sources import STOCK_TRAINERS, Source
from swarmpulse.swarm.network.blob_fetcher import BlobFetcher, FetchFailed
from swarmpulse.swarm.network.connect import enter, start_visitor_node
from swarmpulse.swarm.protocol.addresses import local_address
from swarmpulse.swarm.protocol.blobs import BlobStore
from swarmpulse.swarm.runtime.errors import SwarmpulseError, gist
from swarmpulse.swarm.runtime.progress_bar import progress_bar
from swarmpulse.swarm.runtime.waiting import wait_until
from swarmpulse.swarm.sync.model_keeper import KeeperContext

if TYPE_CHECKING:
    from swarmpulse.swarm.dht.node import Node

JOIN_TIMEOUT = 30.0
_SLOWEST_LINK = 100_000  # bytes a second
_SILENCE = 60.0
_STOCK_DONORS = 3
_LONGEST_STOCK_DOWNLOAD = 6 * 3600.0  # long, as the size is unknown. A silent donor times out sooner


class Downloaded(NamedTuple):
    step: int
    fingerprint: str
    names: list[str]
    of_task: bool


class ModelDownload:
    """Downloads the weights from a `Source`. Raises `SwarmpulseError` or `OSError`. Any thread may call `cancel`."""

    def __init__(self, context: KeeperContext, cancelled: Callable[[], bool]) -> None:
        self._context = context
        self._cancelled = cancelled
        self._visitor: Node | None = None

    def run(self, source: Source, draft: Path) -> Downloaded:
        if source is STOCK_TRAINERS:
            return self._pull_from_stock_trainers(draft)
        if not self._context.node.is_member(source.contact):
            raise SwarmpulseError("It does not answer, or is no member of the run.")
        size = 4 * source.parameters
        if 3 * size > psutil.virtual_memory().available or 3 * size > shutil.disk_usage(draft).free:
            raise SwarmpulseError(f"This machine lacks the memory or disk space for a model of {size / 2**30:.1f} GiB.")
        if source.offer is not None:
            return self._take_offer(source.offer, source.parameters, draft)
        return self._pull(source, draft / WEIGHTS_FILE, 60 + size / _SLOWEST_LINK)

    def cancel(self) -> None:
        if (visitor := self._visitor) is not None:
            visitor.close()

    @contextmanager
    def _visiting(self) -> Iterator["Node"]:
        """A temporary node in its own process, so that a failed or large download cannot disturb the run's figures."""
        context = self._context
        with closing(start_visitor_node(context.invitation)) as visitor:
            self._visitor = visitor
            visitor.use_key(context.node.key)
            enter(visitor, [local_address(context.folder.memory.host_maddrs, context.node.id)], JOIN_TIMEOUT)
            yield visitor

    def _pull(self, source: Source, path: Path, timeout: float) -> Downloaded:
        from swarmpulse.swarm.dht.download_calls import download_weights

        with self._visiting() as visitor:
            layout = visitor.ask_layout(source.contact)
            if layout is None or layout.parameters != source.parameters:
                raise SwarmpulseError("It does not answer, or names another model than most peers have.")
            step, weights = download_weights(visitor, source.contact, layout, path, timeout)
            return Downloaded(step, weights, list(layout.shapes), layout.of_task)

    def _pull_from_stock_trainers(self, draft: Path) -> Downloaded:
        from swarmpulse.swarm.dht.download_calls import download_stock_state, stock_donors

        run_id = self._context.spec.namespace or self._context.run.run_id
        room = min(psutil.virtual_memory().available, shutil.disk_usage(draft).free) // 3
        problem = f"None offers its state. That takes a hivemind.Optimizer with the run_id {run_id}, and an open port."
        with self._visiting() as visitor:
            for donor in stock_donors(visitor, run_id)[:_STOCK_DONORS]:
                try:
                    found = download_stock_state(visitor, donor, run_id, draft, room, _LONGEST_STOCK_DOWNLOAD)
                    return Downloaded(*found, of_task=False)
                except SwarmpulseError as error:
                    problem = str(error)
        raise SwarmpulseError(problem)

    def _take_offer(self, offer: CopyOffer, parameters: int, draft: Path) -> Downloaded:
        """Fetch the copy that a leaving peer offers. This uses our own node, to which even a client is connected."""
        import safetensors.torch

        from swarmpulse.swarm.protocol.fingerprint import fingerprint

        store = BlobStore(draft.parent / "blobs")
        fetcher = BlobFetcher(self._context.node, store, self._cancelled)
        self._fetch(fetcher, [offer.digest], offer.node)
        copy = store.get_message(offer.digest, ModelCopy)
        if copy.step != offer.step or not copy.file.is_well_cut or copy.file.size > 8 * parameters + 2**24:
            raise SwarmpulseError("It offers something other than it has reported.")
        with progress_bar(f"Taking a copy of step {copy.step:,} from the last peer", copy.file.size) as advance:
            self._fetch(fetcher, copy.file.parts, offer.node, advance)
        with (draft / WEIGHTS_FILE).open("wb") as file:
            file.writelines(store.parts_of(copy.file))
        try:
            tensors = safetensors.torch.load_file(draft / WEIGHTS_FILE)
            weights = [tensors[name] for name in copy.names or ()]
        except Exception as error:  # safetensors raises its own
            raise SwarmpulseError(f"Its weights cannot be read: {gist(error)}") from None
        if sum(each.numel() for each in weights) != parameters or not all(each.isfinite().all() for each in weights):
            raise SwarmpulseError("Its weights are not finite, or not those of its model.")
        return Downloaded(copy.step, fingerprint(weights), copy.names or [], copy.of_task)

    def _fetch(
        self, fetcher: BlobFetcher, digests: list[str], source: str, on_bytes: Callable[[int], object] = int
    ) -> None:
        """Fetch blobs, retrying until the peer has long been silent, because it has the only copy."""
        heard_at = time.monotonic()
        while True:
            before = fetcher.bytes_received
            try:
                return fetcher.fetch(digests, source, on_bytes)
            except FetchFailed:
                heard_at = time.monotonic() if fetcher.bytes_received > before else heard_at
                if time.monotonic() - heard_at > _SILENCE or wait_until(self._cancelled, 1.0):
                    raise
