"""Counts a loop's batches as their numbers arrive, and notices a loss that is not finite."""

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Iterator

from swarmpulse.peers.loop.batches import Batch
from swarmpulse.peers.loop.train_state import TrainState
from swarmpulse.swarm.metrics.meter import MAX_SKIPPED_BATCHES

POOL_SIZE = 6


class Tally:
    """A loop's counts. The training thread adds batches, and the publisher reads the result under `current`."""

    def __init__(self) -> None:
        self.state = TrainState()
        self.diverged_at: int | None = None
        self.pooling = False
        """Under several ranks, counts wait in a pool until the ranks add theirs up."""
        self._pool = [0.0] * POOL_SIZE
        self._pool_step = 0
        self._overflows = 0
        self._arriving: deque[Batch] = deque()
        self._lock = threading.Lock()  # never held across I/O or a wait for the GPU

    def add(self, batch: Batch) -> None:
        with self._lock:
            self._arriving.append(batch)
            self._count_arrived()

    def catch_up(self) -> bool:
        """Count the batches whose numbers have arrived from the GPU. Returns whether none is still pending."""
        with self._lock:
            self._count_arrived()
            return not self._arriving

    def wait_for_device(self) -> None:
        for batch in list(self._arriving):
            batch.wait()
        self.catch_up()

    @contextlib.contextmanager
    def current(self) -> Iterator[TrainState]:
        """The up-to-date state, under the lock, for another thread to read or change."""
        with self._lock:
            self._count_arrived()
            yield self.state

    def take_pool(self) -> list[float]:
        with self._lock:
            pool = self._pool
            self._pool = [0.0] * POOL_SIZE
        return pool

    def add_pooled(self, sums: list[float]) -> None:
        batches, weighted_loss, weight, samples, tokens, with_tokens = sums
        if batches:
            with self._lock:
                loss = weighted_loss / weight if weight and math.isfinite(weighted_loss) else None
                self.state.add(
                    self._pool_step, loss, int(samples), int(tokens) if with_tokens else None, time.monotonic()
                )

    def _count_arrived(self) -> None:
        while self._arriving and self._arriving[0].arrived():
            batch = self._arriving.popleft()
            loss, samples, tokens = batch.read()
            if loss is not None:
                self._overflows = 0 if math.isfinite(loss) else self._overflows + 1
                if self._overflows > (MAX_SKIPPED_BATCHES if batch.scaled else 0) and self.diverged_at is None:
                    self.diverged_at = batch.step
                loss = None if self._overflows else loss
            if self.pooling:
                weight = 0 if loss is None else samples or 1
                parts = (1, (loss or 0) * weight, weight, samples, tokens or 0, tokens is not None)
                self._pool = [a + b for a, b in zip(self._pool, parts, strict=True)]
                self._pool_step = batch.step
            else:
                self.state.add(batch.step, loss, samples, tokens, batch.at)
