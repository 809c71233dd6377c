"""`swarmpulse stop` and its kin. A decision goes into the database, and a coordinator delivers it from there.

If none is up, the command becomes one for a moment. Peers know that address and key, and their last counts need
somewhere to go when the whole swarm leaves at once.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from loguru import logger

from swarmpulse.peers.coordinator.books import Books
from swarmpulse.peers.coordinator.coordinator import Coordinator
from swarmpulse.peers.coordinator.options import CoordinatorOptions
from swarmpulse.peers.coordinator.organiser import order
from swarmpulse.schemas.decision import Action
from swarmpulse.swarm.core.rollcall import RollCall
from swarmpulse.swarm.errors import JoinError, SwarmpulseError
from swarmpulse.swarm.identity import Identity

_COORDINATOR_PATIENCE = 20.0
_POLL = 0.1


@contextmanager
def steer(books: Books, action: Action, reason: str, *, at_once: bool, ack_timeout: float) -> Iterator[RollCall]:
    """Take a decision, and yield the answers that came within `ack_timeout`."""
    signer, last = Identity.load(books.folder.signing_key_path()).id, books.status()
    record = partial(order, books.database, signer, action=action, reason=reason, at_once=at_once)
    with ExitStack() as stack:
        if not last.coordinator_alive:
            logger.info("The coordinator is down, so this command stands in for it.")
            options = CoordinatorOptions(state_dir=books.folder.path, ack_timeout=ack_timeout)
            try:
                stack.enter_context(Coordinator(options, standing_in=True))
            except SwarmpulseError as error:
                record(last)
                raise JoinError(f"The {action} is recorded for the coordinator's next start. {error}") from None
            _soon(lambda: books.status().updated_at > last.updated_at, _COORDINATOR_PATIENCE)
        decision = record(books.status())
        if not _soon(lambda: books.database.was_announced(decision), _COORDINATOR_PATIENCE):
            raise JoinError(
                f"The {action} is recorded, but the coordinator that holds {books.folder.path} has not sent it. "
                "If it hangs, kill it and run this command again."
            )
        # It begins with the peers of last time: those in client mode may take a while to dial a stand-in.
        call = RollCall(decision, ack_timeout, last, time.monotonic())
        _follow(call, books, call.closes)
        yield call
        if not last.coordinator_alive and action == "stop":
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
