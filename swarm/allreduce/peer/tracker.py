"""hivemind's progress tracker, made fit for fast steps."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

from hivemind.optim.progress_tracker import ProgressTracker
from hivemind.p2p import PeerID
from hivemind.utils.timed_storage import ValueWithExpiration, get_dht_time
from loguru import logger

from swarmpulse.swarm.allreduce.reconciliation import FAR_AHEAD
from swarmpulse.swarm.runtime.errors import NodeDown

_GOODBYE_TIMEOUT = 3.0
_TICK = 0.05


class Tracker(ProgressTracker):
    """A progress tracker with hivemind's protocol, run by two plain threads that each keep one DHT call in flight.

    hivemind's starts a signed store at every batch and waits for none. With fast batches they pile up until the DHT
    process serves nothing else, averaging fails, and the process hangs at exit. It also holds the lock that a global
    step needs for as long as each read takes.
    """

    alone = False
    """Whether the last read listed no other peer. Unlike `global_progress`, it stays current during a global step."""
    _withdrawn = _apart = False

    def __init__(self, is_outsider: Callable[[str], bool], *args: Any, **options: Any) -> None:
        self._is_outsider = is_outsider
        super().__init__(*args, **options)

    def run(self) -> None:
        reporter = threading.Thread(target=self._keep_reporting, name=f"{self.name}-reporter", daemon=True)
        reporter.start()
        fetched_at = 0.0
        while not self.shutdown_triggered.wait(_TICK):
            in_step = self.lock_global_progress.locked()
            if get_dht_time() >= (
                fetched_at + self.default_refresh_period if in_step else self.global_progress.next_fetch_time
            ):
                self._fetch()
                fetched_at = get_dht_time()
        reporter.join()
        self.shutdown_complete.set()

    def withdraw(self) -> None:
        if not self._withdrawn:
            self._withdrawn = True
            self.should_report_progress.set()

    def rejoin(self, epoch: int, samples: int) -> None:
        self._withdrawn = False
        self.report_local_progress(epoch, samples_accumulated=samples)

    def shutdown(self, timeout: float | None = None, *, goodbye: bool = True) -> None:
        """Stop, and wait until our record is cleared, which hivemind does not. Until then, others wait for us."""
        self.shutdown_triggered.set()
        self.should_report_progress.set()
        self.shutdown_complete.wait(_GOODBYE_TIMEOUT)
        if goodbye:
            with contextlib.suppress(OSError):  # a timeout is one
                self._store(None).result(_GOODBYE_TIMEOUT)

    def __del__(self) -> None:
        """Do nothing: the optimizer shuts the tracker down."""

    def _keep_reporting(self) -> None:
        contributed_at = -float("inf")
        while not self.shutdown_triggered.is_set():
            self.should_report_progress.wait(self.metadata_expiration / 2)
            self.should_report_progress.clear()
            progress = self.local_progress
            hidden = self._withdrawn or self._apart
            if progress.samples_accumulated > 0:
                contributed_at = self.global_epoch
            # As in hivemind, a peer that is not contributing stays unlisted, so that nobody waits for it.
            if (hidden or contributed_at >= self.global_epoch - 1) and not self.shutdown_triggered.is_set():
                with contextlib.suppress(OSError):
                    self._await(self._store(None if hidden else progress.dict()))
                self.shutdown_triggered.wait(self.min_refresh_period)

    def _fetch(self) -> None:
        try:
            found = self._await(self.dht.get(self.training_progress_key, latest=True, return_future=True))
        except Exception:  # a timeout, or whatever a stranger's record makes the DHT raise
            return
        records = dict(found.value) if found is not None and isinstance(found.value, dict) else {}
        listed = {subkey for subkey, entry in records.items() if getattr(entry, "value", None) is not None}
        listed -= self._outsiders_ahead({key: records[key].value for key in listed})
        if self._stays_apart([records[key].value for key in listed]):
            listed = set()
        self.alone = bool(records) and not listed - {self._local_public_key}
        if not self.lock_global_progress.acquire(timeout=_TICK):
            return  # a global step is under way
        try:
            if self._local_public_key in listed:  # our own count is fresher here than in the DHT
                records[self._local_public_key] = ValueWithExpiration(self.local_progress.dict(), 0)
            with contextlib.suppress(ValueError, AttributeError):  # a malformed record
                self.global_progress = self._parse_swarm_progress_data({key: records[key] for key in listed})
                self.fetched_global_progress_this_epoch.set()
        finally:
            self.lock_global_progress.release()

    def _outsiders_ahead(self, listed: dict[bytes, Any]) -> set[bytes]:
        """The outsiders ahead of us, by key. hivemind adopts the furthest peer's step, even without its weights."""
        ahead = []
        for key, record in listed.items():
            match record:
                case {"epoch": int(step), "peer_id": bytes(peer), "client_mode": False}:
                    if step > self.local_progress.epoch + 1:
                        ahead.append((step, peer, key))
        outsiders = set()
        with contextlib.suppress(NodeDown):
            for _, peer, key in sorted(ahead, reverse=True):
                if not self._is_outsider(PeerID(peer).to_base58()):
                    break
                outsiders.add(key)
        return outsiders

    def _stays_apart(self, listed: list[Any]) -> bool:
        """Whether we are a client so far ahead that averaging would ruin our weights, which nobody can download."""
        steps = [each.get("epoch") for each in listed if isinstance(each, dict) and not each.get("client_mode")]
        furthest = max((step for step in steps if isinstance(step, int)), default=None)
        apart = self.client_mode and furthest is not None and furthest < self.local_progress.epoch - FAR_AHEAD
        if apart and not self._apart:
            logger.warning(
                "This peer is at step {} and the others at {}, but a client cannot send them its weights. It trains "
                "alone, so that nothing is lost. To share its work, restart it with an open port or --use_auto_relay.",
                self.local_progress.epoch,
                furthest,
            )
        self._apart = apart
        return apart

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
