"""How a peer downloads the coordinator's copy of the model, and hands over a newer one before it leaves."""

import math
import shutil
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import safetensors.torch
import torch
from loguru import logger

from swarmpulse.schemas.calls import Layout
from swarmpulse.schemas.chain import ModelCopy
from swarmpulse.schemas.report import CopyOffer
from swarmpulse.schemas.status import Standing
from swarmpulse.swarm.network.blob_fetcher import BlobFetcher
from swarmpulse.swarm.network.membership import Membership
from swarmpulse.swarm.protocol.blobs import BlobStore
from swarmpulse.swarm.runtime.progress_bar import progress_bar
from swarmpulse.swarm.runtime.waiting import wait_until
from swarmpulse.swarm.sync.shapes import check_shapes

_LONGEST_HANDOVER = 3600.0
_SILENCE = 15.0
_POLL = 0.25


def download_copy(
    member: Membership, offer: CopyOffer, layout: Layout, cancelled: Callable[[], bool]
) -> list[torch.Tensor]:
    """Download the copy's weights, in the order of `layout`. A failed attempt keeps its parts for the next."""
    store = BlobStore(member.folder.path / "downloads")
    fetcher = BlobFetcher(member.node, store, cancelled)
    fetcher.fetch([offer.digest], offer.node)
    copy = store.get_message(offer.digest, ModelCopy)
    store.keep_only({offer.digest, *copy.file.parts})
    with progress_bar("Downloading the coordinator's copy", store.bytes_lacking(copy.file)) as advance:
        fetcher.fetch(copy.file.parts, offer.node, advance)
    tensors = safetensors.torch.load(store.get_payload(copy.file))
    shutil.rmtree(store.folder, ignore_errors=True)
    names = copy.names or [name for name in layout.shapes if name in tensors] or list(tensors)
    check_shapes(list(layout.shapes.items()), [(name, list(tensors[name].shape)) for name in names], "parameters")
    return [tensors[name] for name in names]


class HandOver:
    """Delays a peer's exit until the coordinator has the weights it needs, stops answering, or `cut_short` says so."""

    def __init__(self, member: Membership, cut_short: Callable[[], bool]) -> None:
        self._member = member
        self._cut_short = cut_short

    def await_final_download(self) -> None:
        """Stay until the coordinator has the final weights: every peer that it could dial is about to leave."""
        standing = self._member.ask_standing()
        if standing is not None and standing.wants_weights:
            logger.info("Waiting for the coordinator to download the final weights. Ctrl-C skips that.")
            self._wait_for(lambda standing: not standing.wants_weights)

    def is_last_with(self, step: int, *, final: bool) -> bool:
        """Whether these weights would be lost with us. Of two who leave at once, neither counts on the other."""
        spec = self._member.orders.spec
        patience = 3 * (spec.period + spec.refresh_period + 1) if spec else 0
        standing = self._wait_for(lambda standing: standing.seen_stopping, patience)
        if standing is None or not standing.seen_stopping or standing.holders:
            return False
        return standing.wants_weights if final else step > (standing.kept_copy.step if standing.kept_copy else 0)

    def give(
        self, weights: Mapping[str, torch.Tensor], step: int, of_task: bool, announce: Callable[[CopyOffer], None]
    ) -> None:
        logger.info(
            "Nobody else has step {}, so the coordinator takes a copy before we leave. Ctrl-C skips that.", step
        )
        node = self._member.node
        with tempfile.TemporaryDirectory(prefix=".hand-over-", dir=self._member.folder.path) as folder:
            store = BlobStore(Path(folder))
            tensors = {name: each.detach().cpu().contiguous() for name, each in weights.items()}
            file = store.put_payload(safetensors.torch.save(tensors, metadata={"format": "pt"}))
            digest = store.put_message(ModelCopy(step=step, names=list(weights), file=file, of_task=of_task))
            node.serve_blobs(store)
            announce(CopyOffer(node=node.id, digest=digest, step=step))
            standing = self._wait_for(lambda standing: standing.offer_settled)
        if standing is None or standing.kept_copy is None or standing.kept_copy.step < step:
            logger.warning("The coordinator has no copy of step {}. Keep this peer's checkpoint.", step)

    def _wait_for(self, condition: Callable[[Standing], bool], timeout: float = _LONGEST_HANDOVER) -> Standing | None:
        """Poll until the coordinator's answer meets `condition`, or we give up. Returns its last answer."""
        standing: Standing | None = None
        heard_at = 0.0

        def is_over() -> bool:
            nonlocal standing, heard_at
            if (answer := self._member.ask_standing()) is not None:
                standing = answer
                heard_at = time.monotonic()
            if standing is None or time.monotonic() - heard_at > _SILENCE:
                return True
            return condition(standing) or self._cut_short()

        spec = self._member.orders.spec
        deadline = spec.deadline if spec and spec.deadline else math.inf
        wait_until(is_over, min(timeout, deadline - self._member.clock.now()), _POLL)
        return standing
