"""Getting the weights of an all-reduce run: from the peer that is furthest, or else from the coordinator's copy."""

import asyncio
import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import compress

import torch
from hivemind.optim.state_averager import TrainingStateAverager, dump_optimizer_state
from hivemind.p2p import P2P, PeerID
from loguru import logger

from swarmpulse.schemas.calls import Layout
from swarmpulse.schemas.report import CopyOffer
from swarmpulse.swarm.allreduce.peer.averagers import State
from swarmpulse.swarm.allreduce.peer.copies import download_copy
from swarmpulse.swarm.allreduce.peer.dht_records import read_subkeys
from swarmpulse.swarm.allreduce.peer.outsiders import is_outsider
from swarmpulse.swarm.dht.state_download import receive_state
from swarmpulse.swarm.network.membership import Membership
from swarmpulse.swarm.runtime.errors import SwarmpulseError, gist
from swarmpulse.swarm.runtime.progress_bar import progress_bar
from swarmpulse.swarm.runtime.waiting import wait_until
from swarmpulse.swarm.sync.shapes import OtherModel, check_shapes

_MOST_DONORS = 8
_MOST_ASKED = 32
_TICK = 0.1


class Donors:
    """One attempt to download the run's weights. `layout` is our model's, and `cancelled` ends it at any moment."""

    def __init__(
        self, member: Membership, averager: TrainingStateAverager, layout: Layout, cancelled: Callable[[], bool]
    ) -> None:
        self._member = member
        self._averager = averager
        self._layout = layout
        self._cancelled = cancelled

    def download(self, *, swarm_has_stepped: bool) -> State | None:
        """The best state on offer. None if none is better than ours, or none arrived. Raises `OtherModel`."""
        own_step = self._averager.local_epoch
        donors = self._with_our_model(self._listed(own_step))
        standing = self._member.ask_standing() if self._member.orders.spec else None
        copy = standing.kept_copy if standing else None
        if copy is not None and copy.step <= own_step:
            copy = None
        for donor, (step, layout) in donors.items():
            if copy is not None and step < copy.step:
                break
            same_start = layout is not None and layout.initial is not None and layout.initial == self._layout.initial
            if same_start and step == 0 and not swarm_has_stepped:
                return None
            if self._cancelled():
                return None
            if state := self._from_peer(donor):
                return state
        return self._from_copy(copy) if copy else None

    def _listed(self, least_step: int) -> dict[str, float]:
        """The peers that offer their weights, furthest first, each with its approximate step."""
        try:
            listed = read_subkeys(self._averager.dht, f"{self._averager.prefix}.all_averagers")
        except OSError:  # a timeout is one
            return {}
        found = [
            (step, random.random(), PeerID(peer).to_base58())
            for peer, step in listed.items()
            if isinstance(peer, bytes) and isinstance(step, int | float) and step >= least_step
        ]
        node = self._member.node
        best = {peer: step for step, _, peer in sorted(found, reverse=True)[:_MOST_ASKED] if peer != node.id}
        with ThreadPoolExecutor(_MOST_ASKED) as pool:
            members = list(compress(best, pool.map(node.is_member, best)))
        return {peer: best[peer] for peer in members[:_MOST_DONORS]}

    def _with_our_model(self, steps: dict[str, float]) -> dict[str, tuple[float, Layout | None]]:
        """Donors with our model, and stock trainers, which name none. Raises if all who name one have another."""
        with ThreadPoolExecutor(_MOST_DONORS) as pool:
            layouts = dict(zip(steps, pool.map(self._member.node.ask_layout, steps), strict=True))
        fitting = {}
        mismatch = None
        for peer, layout in layouts.items():
            if is_outsider(layout, self._layout.instance):
                continue
            try:
                if layout is not None:
                    check_shapes(list(self._layout.shapes.items()), list(layout.shapes.items()), "trained parameters")
                fitting[peer] = steps[peer], layout
            except OtherModel as error:
                mismatch = error
        if mismatch is not None and not any(layout for _, layout in fitting.values()):
            raise mismatch
        return fitting

    def _from_peer(self, donor: str) -> State | None:
        began = time.monotonic()
        optimizer_metadata, optimizer_tensors = dump_optimizer_state(self._averager.optimizer)
        size = 4 * self._layout.parameters + sum(each.nbytes for each in optimizer_tensors)
        try:
            with progress_bar("Downloading the weights", size) as advance:
                state = self._receive_in_thread(donor, partial(self._note_bytes, advance))
        except Exception as error:  # hivemind, its daemon and the decoders each raise their own
            logger.warning("Could not download the weights from {}: {}.", donor, gist(error))
            return None
        if state is None:
            return None
        metadata, tensors = state
        logger.info("Finished downloading step {} in {:.1f} s.", metadata["epoch"], time.monotonic() - began)
        weights = len(self._layout.shapes)
        same_optimizer = len(tensors) == weights + len(self._averager.extra_tensors) + len(optimizer_tensors)
        if same_optimizer and len(metadata.get("optimizer_metadata", ())) == len(optimizer_metadata):
            return state
        logger.warning("That peer has another kind of optimizer, so we take only its weights. All should use the same.")
        return self._with_own_optimizer(metadata["epoch"], tensors[:weights])

    def _note_bytes(self, advance: Callable[[int], None], size: int) -> None:
        flow = self._member.node.traffic.down
        wait_until(self._cancelled, flow.delay)  # the donor stalls once the buffers in between are full
        flow.add(size, time.monotonic())
        advance(size)

    def _receive_in_thread(self, donor: str, on_bytes: Callable[[int], None]) -> State | None:
        """Run `_receive` in another thread, since ours may have an event loop of its own, as in a notebook."""
        left = False
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(asyncio.run, self._receive(donor, on_bytes, lambda: left or self._cancelled()))
            try:
                return future.result()
            finally:
                left = True  # ends the transfer if Ctrl-C has interrupted the wait

    async def _receive(self, donor: str, on_bytes: Callable[[int], None], over: Callable[[], bool]) -> State | None:
        """Receive a donor's state on a new connection to the daemon, so closing it ends the transfer at both ends."""
        p2p = await P2P.replicate(self._member.node.daemon_address())
        peer = PeerID.from_base58(donor)
        task = asyncio.create_task(receive_state(p2p, peer, self._layout, with_optimizer=True, on_bytes=on_bytes))
        try:
            while not task.done() and not over():
                await asyncio.wait([task], timeout=_TICK)
            return task.result() if task.done() else None
        finally:
            task.cancel()
            await p2p.shutdown()

    def _from_copy(self, copy: CopyOffer) -> State | None:
        """Download the coordinator's copy. It has no optimizer state, so we keep ours."""
        try:
            weights = download_copy(self._member, copy, self._layout, self._cancelled)
        except OtherModel:
            raise
        except (SwarmpulseError, OSError) as error:
            logger.warning("Could not download the coordinator's copy of the model: {}", gist(error))
            return None
        logger.info("Finished downloading the coordinator's copy of step {}.", copy.step)
        return self._with_own_optimizer(copy.step, weights)

    def _with_own_optimizer(self, step: int, weights: list[torch.Tensor]) -> State:
        metadata, optimizer_tensors = dump_optimizer_state(self._averager.optimizer)
        tensors = [*weights, *self._averager.extra_tensors, *optimizer_tensors]
        return {"epoch": step, "optimizer_metadata": metadata}, tensors
