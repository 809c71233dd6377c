"""What a run's coordinators last said about its rounds."""

import threading
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from swarmpulse.schemas.rounds import TAKES_UPDATES, RoundPoll, RoundState
from swarmpulse.swarm.control import failover
from swarmpulse.swarm.rounds.calls import poll_round
from swarmpulse.swarm.runtime.worker import Worker

if TYPE_CHECKING:
    from swarmpulse.swarm.dht.node import Node

_RETRY_PERIOD = 0.5
_GOODBYE_TIMEOUT = 1.0


class CoordinatorState(NamedTuple):
    """A coordinator, and its latest state."""

    contact: str
    state: RoundState


class RoundWatcher:
    """Keeps one long poll open to each of `contacts`, and calls `on_news` after each answer or failure."""

    def __init__(
        self,
        node: "Node",
        contacts: Callable[[], list[str]],
        poll: Callable[[], RoundPoll],
        on_news: Callable[[], None],
    ) -> None:
        self._node = node
        self._contacts = contacts
        self._poll = poll
        self._on_news = on_news
        self._answers: dict[str, RoundState | None] = {}
        self._lock = threading.Lock()
        self._workers: dict[str, Worker] = {}
        self._closed = False

    def states(self) -> Mapping[str, RoundState]:
        """The latest state of each coordinator that answers, the owner's first. Starts polling any new contacts."""
        contacts = self._contacts()
        with self._lock:
            for contact in set(contacts) - self._workers.keys():
                if not self._closed:
                    self._workers[contact] = Worker("round watcher", partial(self._watch, contact))
                    self._workers[contact].start()
            return {contact: state for contact in contacts if (state := self._answers.get(contact))}

    def furthest(self) -> CoordinatorState | None:
        """The coordinator that has the best chain."""
        return self._choose(failover.best_chain)

    def leader(self) -> CoordinatorState | None:
        """The coordinator in charge, even if the run is paused or has ended."""
        return self._choose(failover.leader)

    def active_leader(self) -> CoordinatorState | None:
        """The coordinator in charge, if it takes updates now."""
        leader = self.leader()
        return leader if leader and leader.state.mode in TAKES_UPDATES else None

    @property
    def has_tried_all(self) -> bool:
        return all(contact in self._answers for contact in self._contacts())

    def ask(self, contact: str, poll: RoundPoll) -> RoundState | None:
        """Poll one coordinator now, from any thread. Its answer is stored unless a newer one arrived meanwhile."""
        state = None
        try:
            state = poll_round(self._node, contact, poll)
        finally:
            with self._lock:
                known = self._answers.get(contact)
                overtaken = state and known and state.session == known.session and state.version < known.version
                if not overtaken:
                    self._answers[contact] = state
            self._on_news()
        return state

    def say_goodbye(self, contact: str, poll: RoundPoll) -> None:
        """Send a last poll with a short timeout, so that the open step no longer counts on this peer."""
        poll_round(self._node, contact, poll, _GOODBYE_TIMEOUT)

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for worker in self._workers.values():
            worker.close()

    def _choose(self, rule: Callable[[Mapping[str, RoundState]], str | None]) -> CoordinatorState | None:
        states = self.states()
        contact = rule(states)
        return CoordinatorState(contact, states[contact]) if contact else None

    def _watch(self, contact: str) -> float:
        if contact not in self._contacts():
            return _RETRY_PERIOD
        known = self._answers.get(contact)
        began = time.monotonic()
        state = self.ask(contact, self._poll().model_copy(update={"seen": known and (known.session, known.version)}))
        return 0 if state else _RETRY_PERIOD - (time.monotonic() - began)
