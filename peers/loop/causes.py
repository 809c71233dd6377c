"""The causes for which a loop should stop, as any thread, signal handler or other guard of the process finds them."""

import weakref
from collections.abc import Callable, Iterable

from swarmpulse.swarm.control.lifecycle import own_causes, winning_cause
from swarmpulse.swarm.control.orders import Halt

# A guard and a peer are made apart, and their user does not introduce them, so this is where they find each other.
_in_this_process: "weakref.WeakSet[StopCauses]" = weakref.WeakSet()


class StopCauses:
    """An append-only list, so it needs no lock. `look` gives the causes that hold now, and changes nothing."""

    def __init__(self, look: Callable[[], Iterable[Halt | None]], *, of_peer: bool) -> None:
        self._look = look
        self.of_peer = of_peer
        self._found: list[Halt] = []
        _in_this_process.add(self)

    @property
    def winner(self) -> Halt | None:
        return winning_cause(self._found)

    @property
    def own(self) -> list[Halt]:
        return own_causes(self._found)

    def add(self, cause: Halt | None) -> None:
        if cause is not None and cause not in self._found:
            self._found.append(cause)

    def refresh(self) -> Halt | None:
        """Look for new causes, and return the most pressing one."""
        for cause in self._look():
            self.add(cause)
        return next(iter(self.own), self.winner)

    def refresh_with_siblings(self) -> Halt | None:
        """For whoever makes the loop wait: the process's other guards get no turn meanwhile."""
        for sibling in self._siblings():
            self.add(sibling.refresh())
        return self.refresh()

    def tell_peers(self, halt: Halt) -> None:
        """A guard has ended the loop. This lets the swarm and `peer.exit_code` know why."""
        for sibling in self._siblings():
            if sibling.of_peer:
                sibling.add(halt)

    def clear(self) -> None:
        self._found = []

    def close(self) -> None:
        _in_this_process.discard(self)

    def _siblings(self) -> list["StopCauses"]:
        """Two peers in one process train two models, so they are independent."""
        others = [each for each in _in_this_process.copy() if each is not self]
        return [each for each in others if not (each.of_peer and self.of_peer)]
