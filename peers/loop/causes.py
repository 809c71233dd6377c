"""Collects the reasons for a loop to stop, from any thread, signal handler or other guard in the process."""

import weakref
from collections.abc import Callable, Iterable

from swarmpulse.swarm.control.lifecycle import own_causes, winning_cause
from swarmpulse.swarm.control.orders import Halt

# The user creates guards and peers separately, so they find each other through this set.
_in_this_process: "weakref.WeakSet[StopCauses]" = weakref.WeakSet()


class StopCauses:
    """One loop's reasons to stop: append-only, so lock-free. `look` gives those that hold now, without side effects."""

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
        """Like `refresh`, but also checks the process's other guards, which cannot run while this one waits."""
        for sibling in self._siblings():
            self.add(sibling.refresh())
        return self.refresh()

    def tell_peers(self, halt: Halt) -> None:
        """Tell this process's peers why a guard ended the loop, for the swarm and for `peer.exit_code`."""
        for sibling in self._siblings():
            if sibling.of_peer:
                sibling.add(halt)

    def clear(self) -> None:
        self._found = []

    def close(self) -> None:
        _in_this_process.discard(self)

    def _siblings(self) -> list["StopCauses"]:
        """The process's other guards and peers. Two peers are not siblings, since they train separate models."""
        others = [each for each in _in_this_process.copy() if each is not self]
        return [each for each in others if not (each.of_peer and self.of_peer)]
