"""The organiser's own decisions. They go into the database first, so they hold whether or not the coordinator is up."""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing

from loguru import logger

from swarmpulse.peers.coordinator.announcer import Announcer
from swarmpulse.peers.coordinator.books import Books
from swarmpulse.peers.coordinator.database import Database
from swarmpulse.peers.observer.observer import Observer
from swarmpulse.schemas.calls import Offer
from swarmpulse.schemas.decision import Action, Decision
from swarmpulse.schemas.status import RunStatus
from swarmpulse.swarm.core.orders import Orders
from swarmpulse.swarm.core.policy import decide
from swarmpulse.swarm.core.rollcall import RollCall
from swarmpulse.swarm.entry import enter, start_visitor_node
from swarmpulse.swarm.errors import ConfigError, JoinError
from swarmpulse.swarm.identity import Identity

_MAX_REASON = 300
_COORDINATOR_PATIENCE = 5.0
_DIAL_PATIENCE = 10.0
_POLL = 0.1


def order(
    database: Database, signer: str, status: RunStatus, action: Action, reason: str, *, at_once: bool
) -> Decision:
    """Record a decision, and return the one that now stands. Stopping again changes nothing, unless it hurries."""
    if len(reason) > _MAX_REASON:
        raise ConfigError(f"The reason has {len(reason)} characters. Shorten it to {_MAX_REASON}.")

    def follow_up(orders: Orders) -> Decision | None:
        if orders.stop is not None and action != "stop":
            raise ConfigError(f"The run has ended ({orders.stop.reason}), so it cannot {action}.")
        if orders.stop is not None and (orders.stop.at_step is None or not at_once):
            return None
        decision = decide(orders, status, action, "organiser", reason, time.time())
        return decision.model_copy(update={"at_step": None}) if at_once else decision

    decision = database.add_decision(signer, follow_up).decision
    assert decision is not None
    return decision


def steer(
    books: Books, action: Action, reason: str, *, at_once: bool, ack_timeout: float, seeds: list[str]
) -> RollCall:
    """Take a decision, see it delivered, and wait a bounded time for the answers."""
    identity, before = Identity.load(books.folder.signing_key_path()), books.status()
    if before.coordinator_alive:
        decision = order(books.database, identity.id, before, action, reason, at_once=at_once)
        if _soon(lambda: books.database.was_announced(decision), _COORDINATOR_PATIENCE):
            return _collect_answers(decision, before, books.status, ack_timeout)
    logger.info("The coordinator is not answering, so this command delivers the {} itself.", action)
    memory = books.folder.memory
    with ExitStack() as stack:
        try:
            seeds = list(dict.fromkeys(seeds + memory.initial_peers + memory.neighbours))
            if not seeds:
                raise JoinError("The coordinator knew of no other node.")
            node = stack.enter_context(closing(start_visitor_node()))
            enter(node, seeds, _DIAL_PATIENCE)
            observer = stack.enter_context(closing(Observer(node, Offer(run_id=before.run_id, owner=identity.id))))
            seen = observer.status()
        except JoinError as error:
            decision = order(books.database, identity.id, before, action, reason, at_once=at_once)
            if before.active_peers == 0:
                return RollCall(decision, 0, before, 0)
            raise JoinError(
                f"The {action} is recorded, but reached nobody. {error} Start the coordinator, which will deliver it, "
                "or name any live peer with --initial_peers."
            ) from None
        decision = order(books.database, identity.id, seen, action, reason, at_once=at_once)
        Announcer(node, identity, before.run_id, books.database).announce_orders()
        return _collect_answers(decision, seen, observer.status, ack_timeout)


def _collect_answers(decision: Decision, before: RunStatus, look: Callable[[], RunStatus], timeout: float) -> RollCall:
    call = RollCall(decision, timeout, before, time.monotonic())
    call.update(look())
    while not call.closes(time.monotonic()):
        time.sleep(_POLL)
        call.update(look())
    return call


def _soon(condition: Callable[[], bool], timeout: float) -> bool:
    give_up = time.monotonic() + timeout
    while not condition():
        if time.monotonic() >= give_up:
            return False
        time.sleep(_POLL / 4)
    return True
