"""Fetches what a peer needs to reach the head, while its training goes on."""

import shutil
from collections.abc import Callable
from typing import NamedTuple

from swarmpulse.schemas.chain import ModelInfo, Payload
from swarmpulse.schemas.rounds import Head
from swarmpulse.swarm.network.blob_fetcher import BlobFetcher, FetchFailed
from swarmpulse.swarm.network.blob_sources import Mirrors
from swarmpulse.swarm.network.membership import Membership
from swarmpulse.swarm.protocol.addresses import peer_id_in
from swarmpulse.swarm.protocol.blobs import BlobStore, MissingBlob
from swarmpulse.swarm.rounds.chain.catch_up import Route, fetch_info, find_route
from swarmpulse.swarm.rounds.watcher import RoundWatcher
from swarmpulse.swarm.runtime.activities import Activities
from swarmpulse.swarm.runtime.progress_bar import progress_bar
from swarmpulse.swarm.runtime.worker import Worker
from swarmpulse.swarm.sync.shapes import OtherModel

_IDLE = 5.0
_RETRY_PERIOD = 0.5


class ModelDigests(NamedTuple):
    """The digests of a peer's trained and frozen tensors. Compare with `is` to tell whether they were taken anew."""

    weights: str
    frozen: str


class FetchedRoute(NamedTuple):
    """A catch-up route that starts from the weights with these `digests`, with all its blobs on disk."""

    digests: ModelDigests
    route: Route
    info: ModelInfo


class Downloader:
    """Prefetches steps. Set `digests` to the model's, and apply `fetched` once it is for those."""

    def __init__(
        self,
        member: Membership,
        watcher: RoundWatcher,
        check_model: Callable[[ModelInfo], None],  # raises `OtherModel`
        on_news: Callable[[], None],
        activities: Activities,
    ) -> None:
        self.store = BlobStore(member.folder.path / "downloads")
        self.digests: ModelDigests | None = None
        self.fetched: FetchedRoute | None = None
        self.other_model: OtherModel | None = None
        self.resting = False
        self._member = member
        self._watcher = watcher
        self._check_model = check_model
        self._on_news = on_news
        self._activities = activities
        self.mirrors = Mirrors(member.identity.id, list(map(peer_id_in, member.seeds)))
        self._model: tuple[Head, ModelInfo] | None = None
        self._tidied_for: ModelDigests | None = None
        self._to_snapshot: Route | None = None  # kept through failures, while the head moves on to newer ones
        self._worker = Worker("downloader", self._turn)
        self._fetcher = BlobFetcher(member.node, self.store, self._cancelled, self.mirrors)

    def start(self) -> None:
        self._worker.start()

    def nudge(self) -> None:
        self._worker.nudge()

    def close(self) -> None:
        """Stop, and delete the downloads, unless the next start can resume a partial snapshot from them."""
        self._worker.close(timeout=2)
        if self._to_snapshot is None:
            shutil.rmtree(self.store.folder, ignore_errors=True)

    def _cancelled(self) -> bool:
        return self._worker.closing or self.resting

    def _turn(self) -> float:
        furthest = self._watcher.furthest()
        digests = self.digests
        fetched = self.fetched
        if furthest is None or digests is None or self.resting or self.other_model is not None:
            return _IDLE
        origin, state = furthest
        head = state.head
        ready = fetched.route if fetched is not None and fetched.digests is digests else None
        if ready is not None and (ready.end.digest == head.digest or ready.snapshot is not None):
            return _IDLE
        self.mirrors.update(state.mirrors, self._member.subscriber.coordinators.values())
        try:
            with self._activities.during("transferring"):
                self.fetched = self._fetch(origin, head, digests)
        except OtherModel as error:
            self.other_model = error
        except MissingBlob:
            self._to_snapshot = None
            return _RETRY_PERIOD
        except FetchFailed:  # the watcher finds out whether the coordinator is gone
            return _RETRY_PERIOD
        self._on_news()
        return _IDLE

    def _fetch(self, origin: str, head: Head, digests: ModelDigests) -> FetchedRoute:
        if self._model is None or (head.step == 0 and head != self._model[0]):  # the model may change until step 1
            info = fetch_info(self._fetcher, origin, head)
            self._check_model(info)
            self._model = head, info
        info = self._model[1]
        route = self._to_snapshot or find_route(
            self._fetcher, origin, head, info.size, lambda link: link.step.weights == digests.weights
        )
        if route.snapshot is not None:
            route = self._to_snapshot = route._replace(steps=[])
        payloads = [*route.payloads(), *([info.constants] if info.frozen_digest != digests.frozen else [])]
        parts = [part for payload in payloads for part in payload.parts]
        if self._tidied_for is not digests:  # the weights have changed, so no fetched route is being read
            self._tidied_for = digests
            self.store.keep_only({*parts, route.start.digest, *(link.digest for link in route.steps)})
        self._fetch_payloads(origin, route, payloads)
        self._to_snapshot = None
        return FetchedRoute(digests, route, info)

    def _fetch_payloads(self, origin: str, route: Route, payloads: list[Payload]) -> None:
        parts = [part for payload in payloads for part in payload.parts]
        if route.snapshot is None and len(payloads) <= 2:  # one step and its buffers need no progress bar
            self._fetcher.fetch(parts, origin)
            return
        what = "the snapshot of step" if route.snapshot else "the steps up to"
        size = sum(map(self.store.bytes_lacking, payloads))
        with progress_bar(f"Downloading {what} {route.end.step.step:,}", size) as advance:
            self._fetcher.fetch(parts, origin, advance)
