"""hivemind's progress tracker, made fit for fast steps."""

import contextlib
import threading
from typing import Any

from hivemind.optim.progress_tracker import ProgressTracker
from hivemind.utils.timed_storage import ValueWithExpiration, get_dht_time

_GOODBYE_TIMEOUT = 3.0
_TICK = 0.05


class Tracker(ProgressTracker):
    """It speaks the same protocol, from two plain threads that each keep one call in flight.

    hivemind's starts a signed store at every batch and waits for none. With fast batches they pile up until the DHT
    process serves nothing else, averaging fails, and the process hangs at exit. It also holds the lock that a global
    step needs for as long as each read takes.
    """

    def run(self) -> None:
        reporter = threading.Thread(target=self._keep_reporting, name=f"{self.name}-reporter", daemon=True)
        reporter.start()
        while not self.shutdown_triggered.wait(_TICK):
            if get_dht_time() >= self.global_progress.next_fetch_time:
                self._fetch()
        reporter.join()
        self.shutdown_complete.set()

    def shutdown(self, timeout: float | None = None) -> None:
        """Others wait for us at each step until our record is cleared, and hivemind does not see that through."""
        self.shutdown_triggered.set()
        self.should_report_progress.set()
        self.shutdown_complete.wait(_GOODBYE_TIMEOUT)
        with contextlib.suppress(OSError):  # a timeout is one
            self._store(None).result(_GOODBYE_TIMEOUT)

    def __del__(self) -> None:
        """The optimizer shuts us down."""

    def _keep_reporting(self) -> None:
        contributed_at = -float("inf")
        while not self.shutdown_triggered.is_set():
            self.should_report_progress.wait(self.metadata_expiration / 2)
            self.should_report_progress.clear()
            progress = self.local_progress
            if progress.samples_accumulated > 0:
                contributed_at = self.global_epoch
            # As in hivemind, a peer that is not contributing stays unlisted, so that nobody waits for it.
            if contributed_at >= self.global_epoch - 1 and not self.shutdown_triggered.is_set():
                with contextlib.suppress(OSError):
                    self._await(self._store(progress.dict()))
                self.shutdown_triggered.wait(self.min_refresh_period)

    def _fetch(self) -> None:
        try:
            found = self._await(self.dht.get(self.training_progress_key, latest=True, return_future=True))
        except Exception:  # a timeout, or whatever a stranger's record makes the DHT raise
            return
        records = dict(found.value) if found is not None and isinstance(found.value, dict) else {}
        with self.lock_global_progress, contextlib.suppress(ValueError, AttributeError):  # a malformed record
            if self._local_public_key in records:  # our own count is fresher here than in the DHT
                records[self._local_public_key] = ValueWithExpiration(self.local_progress.dict(), 0)
            self.global_progress = self._parse_swarm_progress_data(records)
            self.fetched_global_progress_this_epoch.set()

    def _store(self, value: dict[str, Any] | None) -> Any:
        expiry = get_dht_time() + self.metadata_expiration
        return self.dht.store(self.training_progress_key, value, expiry, self._local_public_key, return_future=True)

    def _await(self, future: Any) -> Any:
        for _ in range(round(self.metadata_expiration / _TICK)):
            if self.shutdown_triggered.is_set():
                break
            with contextlib.suppress(TimeoutError):
                return future.result(_TICK)
        raise TimeoutError
