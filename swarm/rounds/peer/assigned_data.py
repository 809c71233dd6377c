"""The sequences that the coordinator has dealt to a peer, fetched before they are needed."""

import shutil
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from swarmpulse.schemas.chain import MAX_SPANS, MAX_WITNESSES, Corpus, Spans
from swarmpulse.schemas.rounds import MAX_HELD_SPANS, DealRequest
from swarmpulse.swarm.network.blob_fetcher import BlobFetcher, FetchFailed
from swarmpulse.swarm.network.blob_sources import BlobSource
from swarmpulse.swarm.network.membership import Membership
from swarmpulse.swarm.protocol.blobs import BlobStore, MissingBlob
from swarmpulse.swarm.rounds.calls import ask_for_deal
from swarmpulse.swarm.rounds.dealing import spans
from swarmpulse.swarm.rounds.dealing.dealer import LEASE, locate
from swarmpulse.swarm.rounds.dealing.shards import shard_digests
from swarmpulse.swarm.rounds.watcher import RoundWatcher
from swarmpulse.swarm.runtime.activities import Activities
from swarmpulse.swarm.runtime.errors import NodeDown
from swarmpulse.swarm.runtime.worker import Worker
from swarmpulse.swarm.sync.weight_sync import Sample, Unpack

_SUPPLY = 10.0  # seconds of work that a peer asks for
_RENEWAL = LEASE / 4
_PATIENCE = 0.2
_RETRY_PERIOD = 0.5
_KEPT_SHARDS = 512
_SHARE_OF_UNSENT = 4  # in a long step, requests grow with the unsent work, so that the update names few spans


class AssignedData:
    """A peer's queue of dealt sequences. The training thread takes batches; the first starts a prefetching thread.

    `unjudged` gives the sequences that have been trained on and await a verdict. `on_idle` is called when `take` finds
    none, since the loop then makes no optimizer step, which would bring in new weights. `room` caps a batch's size.
    """

    def __init__(
        self,
        member: Membership,
        watcher: RoundWatcher,
        unjudged: Callable[[], Spans],
        source: BlobSource,
        on_idle: Callable[[], None],
        room: Callable[[], int | None],
        activities: Activities,
    ) -> None:
        self.in_use: Spans = ()
        """The positions of the last batch."""
        self.signs: dict[int, bytes] = {}
        """The last batch's witnesses, by sequence position."""
        self.resting = False
        self.unpack: Unpack = tuple
        """Decodes a shard into its samples. Set it before the first `take`."""
        self._member = member
        self._watcher = watcher
        self._unjudged = unjudged
        self._on_idle = on_idle
        self._room = room
        self._activities = activities
        self._store = BlobStore(member.folder.path / "dealt")
        self._changed = threading.Condition()
        self._ready: dict[int, Sample] = {}  # by position
        self._corpus: Corpus | None = None
        self._digests: list[str] = []
        self._kept: dict[str, None] = {}  # the shards on disk, least recently used first
        self._batch_size = self._taken = self._supply = 0
        self._counted_from = self._renewed_at = 0.0
        self._session: str | None = None
        self._worker = Worker("dealt data", self._turn)
        self._fetcher = BlobFetcher(member.node, self._store, lambda: self._worker.closing, source)

    def take(self, size: int) -> list[Sample] | None:
        """Up to `size` samples, or None if none arrive in a moment, so that the loop can check for a pause or stop."""
        is_first = not self._batch_size
        self._batch_size = size
        if is_first:
            self._counted_from = time.monotonic()
            self._worker.start()
        with self._changed, self._activities.during("waiting"):
            self.in_use = ()
            self.signs = {}
            if not self._can_deal():
                self._worker.nudge()
            if self._changed.wait_for(self._can_deal, _PATIENCE):
                return self._take_ready(min(size, self._room() or size))
        self._on_idle()
        return None

    def nudge(self) -> None:
        """Renew the assignment at once if another coordinator leads, or the leader has restarted."""
        leader = self._watcher.active_leader()
        if leader is not None and leader.state.session != self._session:
            self._worker.nudge()

    def witness(self, signs_of: Callable[[list[int]], list[bytes]]) -> None:
        """Record the last batch's witnesses. Call it after the backward pass."""
        positions = list(spans.positions(self.in_use))
        self.signs = dict(zip(positions, signs_of(positions), strict=True))

    def close(self) -> None:
        """Give the unused sequences back, so that nobody waits for their lease to end."""
        self._worker.close(timeout=2)
        if self._session is not None and (leader := self._watcher.active_leader()):
            with suppress(NodeDown):
                ask_for_deal(self._member.node, leader.contact, DealRequest(holding=(), wanted=0), timeout=1)
        shutil.rmtree(self._store.folder, ignore_errors=True)

    def _take_ready(self, size: int) -> list[Sample]:
        lowest = sorted(self._ready)[: min(size, MAX_WITNESSES // 2)]
        self.in_use = spans.union((each, each + 1) for each in lowest)[: MAX_SPANS // 2]
        positions = list(spans.positions(self.in_use))
        self._taken += len(positions)
        batch = [self._ready.pop(each) for each in positions]
        if self._runs_low():
            self._worker.nudge()
        return batch

    def _can_deal(self) -> bool:
        """Whether samples are ready and still ours: after a suspend or a change of coordinator, they may not be."""
        leader = self._watcher.active_leader()
        is_current = leader is not None and leader.state.session == self._session
        return bool(self._ready) and is_current and 0 <= time.time() - self._renewed_at < LEASE

    def _runs_low(self) -> bool:
        return len(self._ready) < max(self._batch_size, self._supply // 2)

    def _turn(self) -> float:
        spec = self._member.orders.spec
        if (leader := self._watcher.active_leader()) is None or spec is None or spec.corpus is None:
            return _RETRY_PERIOD
        contact, state = leader
        is_wanted = state.mode == "leading" and not self.resting
        if not is_wanted and state.session == self._session:  # while resting, only renew with a new coordinator
            return _RETRY_PERIOD
        with self._changed:
            if spec.corpus != self._corpus:  # the organiser can replace the data until step 1
                self._ready = {}
            wanted = self._wanted(spec.task.target_batch_size) if is_wanted and self._runs_low() else 0
            held = spans.union(((each, each + 1) for each in self._ready), self.in_use)
        held = spans.union(held, self._unjudged())
        asked_at = time.time()
        deal = ask_for_deal(self._member.node, contact, DealRequest(holding=held[:MAX_HELD_SPANS], wanted=wanted))
        if deal is None:
            return _RETRY_PERIOD
        assigned = spans.union(deal.assigned)
        with self._changed:
            lost = set(spans.positions(spans.without(held, assigned)))
            self._ready = {position: each for position, each in self._ready.items() if position not in lost}
            self._renewed_at = asked_at
            self._session = state.session
            self._changed.notify_all()
        try:
            with self._activities.during("transferring"):
                self._fetch(spans.first(spans.without(assigned, held), wanted), contact)
        except (FetchFailed, MissingBlob):
            return _RETRY_PERIOD
        return _RENEWAL

    def _wanted(self, target_batch_size: int) -> int:
        """How many sequences to ask for, by this peer's speed. Much more than a step's worth would mix up passes."""
        now = time.monotonic()
        speed = self._taken / max(now - self._counted_from, 1e-3)
        self._taken = 0
        self._counted_from = now
        enough = max(round(speed * _SUPPLY), spans.count(self._unjudged()) // _SHARE_OF_UNSENT)
        self._supply = max(2 * self._batch_size, min(enough, target_batch_size))
        return self._supply

    def _fetch(self, new: Spans, origin: str) -> None:
        spec = self._member.orders.spec
        assert spec is not None and spec.corpus is not None
        if spec.corpus != self._corpus:
            self._store.keep_only(set())  # remove the shards that a killed peer left behind
            self._fetcher.fetch(spec.corpus.shards.parts, origin)
            self._digests = shard_digests(self._store, spec.corpus)
            self._corpus = spec.corpus
        places = {position: locate(spec.corpus, spec.task.seed, position) for position in spans.positions(new)}
        digests = {shard: self._digests[shard] for shard, _ in places.values()}
        self._fetcher.fetch(digests.values(), origin)
        shards = {shard: self.unpack(self._store.get(each)) for shard, each in digests.items()}
        with self._changed:
            self._ready |= {position: shards[shard][row] for position, (shard, row) in places.items()}
            self._changed.notify_all()
        for digest in digests.values():
            self._kept[digest] = self._kept.pop(digest, None)
        for digest in list(self._kept)[:-_KEPT_SHARDS]:
            del self._kept[digest]
            self._store.remove(digest)
