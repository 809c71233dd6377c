"""Seeing an order from the command line through to the peers.

If no coordinator is up, the command becomes one for a moment. Peers know that address and key, and their last counts
need somewhere to go when the whole swarm leaves at once.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from loguru import logger

from swarmpulse.peers.coordinator.books import Books
from swarmpulse.peers.coordinator.coordinator import Coordinator
from swarmpulse.peers.coordinator.options import CoordinatorOptions
from swarmpulse.schemas.status import RunStatus
from swarmpulse.swarm.core.rollcall import RollCall
from swarmpulse.swarm.errors import JoinError, SwarmpulseError

_COORDINATOR_PATIENCE = 20.0
_POLL = 0.1


@contextmanager
def delivering(books: Books, order: Callable[[], object], ack_timeout: float) -> Iterator[RunStatus]:
    """Give the order, wait until it has been sent, and yield the figures from before."""
    last = books.status()
    with ExitStack() as stack:
        if not last.coordinator_alive:
            logger.info("The coordinator is down, so this command stands in for it.")
            options = CoordinatorOptions(state_dir=books.folder.path, ack_timeout=ack_timeout)
            try:
                stack.enter_context(Coordinator(options, standing_in=True))
            except SwarmpulseError as error:
                order()
                raise JoinError(f"The order is recorded for the coordinator's next start. {error}") from None
            _soon(lambda: books.status().updated_at > last.updated_at, _COORDINATOR_PATIENCE)
        order()
        edition = books.database.edition()
        if not _soon(lambda: (books.database.noted("announced") or 0) >= edition, _COORDINATOR_PATIENCE):
            raise JoinError(
                f"The order is recorded, but the coordinator that holds {books.folder.path} has not sent it. "
                "If it hangs, kill it and start it again."
            )
        yield last


@contextmanager
def steer(books: Books, order: Callable[[], object], ack_timeout: float) -> Iterator[RollCall]:
    """Take a decision, and yield the answers that came within `ack_timeout`."""
    with delivering(books, order, ack_timeout) as last:
        decision = books.database.orders().latest
        assert decision is not None
        # It begins with the peers of last time: those in client mode may take a while to dial a stand-in.
        call = RollCall(decision, ack_timeout, last, time.monotonic())
        _follow(call, books, call.closes)
        yield call
        if not last.coordinator_alive and decision.action == "stop":
            logger.info("Staying until the peers have saved and left. They stop even if you press Ctrl-C.")
            _follow(call, books, call.peers_are_done)


def _follow(call: RollCall, books: Books, is_over: Callable[[float], bool]) -> None:
    call.update(books.status())
    while not is_over(time.monotonic()):
        time.sleep(_POLL)
        call.update(books.status())


def _soon(condition: Callable[[], bool], timeout: float) -> bool:
    give_up = time.monotonic() + timeout
    while not condition():
        if time.monotonic() >= give_up:
            return False
        time.sleep(_POLL / 4)
    return True
