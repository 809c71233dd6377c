"""Delivering an order from the command line to the peers.

If no coordinator is up, the command becomes one for a moment. Peers know that address and key, and their last counts
need somewhere to go when the whole swarm leaves at once.
"""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Generic, NamedTuple, TypeVar

from loguru import logger

from swarmpulse.peers.coordinator.coordinator import Coordinator
from swarmpulse.peers.coordinator.options import CoordinatorOptions
from swarmpulse.peers.coordinator.store.run_store import RunStore
from swarmpulse.schemas.decision import Decision
from swarmpulse.schemas.spec import Rollback
from swarmpulse.schemas.status import RunStatus
from swarmpulse.swarm.control.ack_tracker import AckTracker
from swarmpulse.swarm.runtime.errors import JoinError, SwarmpulseError
from swarmpulse.swarm.runtime.state_folder import FolderInUse
from swarmpulse.swarm.runtime.waiting import wait_until

Result = TypeVar("Result")

_COORDINATOR_PATIENCE = 30.0
_ROLLBACK_PATIENCE = 600.0
_POLL = 0.1


class _StandIn:
    """Becomes the coordinator whenever none holds the folder. Another command's stand-in may come and go meanwhile."""

    def __init__(self, store: RunStore, ack_timeout: float, stack: ExitStack) -> None:
        self.is_ours = False
        self._store = store
        self._options = CoordinatorOptions(state_dir=store.folder.path, ack_timeout=ack_timeout)
        self._stack = stack

    def ensure(self) -> None:
        if self.is_ours or self._store.folder.in_use():
            return
        last_turn = self._store.status().updated_at
        logger.info("The coordinator is down, so this command stands in for it.")
        try:
            self._stack.enter_context(Coordinator(self._options, deliver_only=True))
        except FolderInUse:
            return
        except SwarmpulseError as error:
            raise JoinError(f"The order is recorded for the coordinator's next start. {error}") from None
        self.is_ours = True
        wait_until(lambda: self._store.status().updated_at > last_turn, _COORDINATOR_PATIENCE)


class Delivery(NamedTuple, Generic[Result]):
    """What the order returned, the run's status before it, and the stand-in for a coordinator that is down."""

    result: Result
    before: RunStatus
    stand_in: _StandIn


@contextmanager
def delivering(store: RunStore, order: Callable[[], Result], ack_timeout: float) -> Iterator[Delivery[Result]]:
    """Give the order, and wait until it has been sent."""
    before = store.status()
    with ExitStack() as stack:
        stand_in = _StandIn(store, ack_timeout, stack)
        try:
            stand_in.ensure()
        except JoinError:
            order()
            raise
        result = order()
        edition = store.database.edition()

        def is_sent() -> bool:
            if (store.database.noted("announced") or 0) < edition:
                stand_in.ensure()
            return bool((store.database.noted("announced") or 0) >= edition)

        if not wait_until(is_sent, _COORDINATOR_PATIENCE):
            raise JoinError(
                f"The order is recorded, but the coordinator that holds {store.folder.path} has not sent it. "
                "If it hangs, kill it and start it again."
            )
        yield Delivery(result, before, stand_in)


@contextmanager
def decide_and_track(store: RunStore, order: Callable[[], Decision], ack_timeout: float) -> Iterator[AckTracker]:
    """Take a decision, and yield its tracker once the peers have acknowledged or `ack_timeout` has passed."""
    with delivering(store, order, ack_timeout) as (decision, before, stand_in):
        # Expect the peers of the last status: those in client mode may take a while to dial a stand-in.
        acks = AckTracker(decision, ack_timeout, before, time.monotonic())
        _follow(acks, store, stand_in, acks.closes)
        yield acks
        if stand_in.is_ours and decision.action == "stop":
            logger.info("Staying until the peers have saved and left. They stop even if you press Ctrl-C.")
            _follow(acks, store, stand_in, acks.peers_are_done)


def await_rollback(store: RunStore, order: Rollback) -> None:
    """Wait until the run's figures and checkpoints are those of the earlier step."""
    with delivering(store, lambda: None, ack_timeout=0) as delivery:

        def is_settled() -> bool:
            delivery.stand_in.ensure()
            return store.database.has_settled(order)

        if not wait_until(is_settled, _ROLLBACK_PATIENCE):
            raise JoinError("The order is recorded, but the coordinator has not carried it out yet. See its log.")
    if (spec := store.database.spec()).rollback is None:
        raise SwarmpulseError(f"Revision {spec.revision}: {spec.change}")


def _follow(acks: AckTracker, store: RunStore, stand_in: _StandIn, is_over: Callable[[float], bool]) -> None:
    def has_ended() -> bool:
        acks.update(store.status(), store.database.orders())
        if is_over(time.monotonic()):
            return True
        stand_in.ensure()
        return False

    wait_until(has_ended, math.inf, _POLL)  # the tracker keeps the deadline
