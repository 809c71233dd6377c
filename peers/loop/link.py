"""What a loop's controller exchanges with a swarm."""

from collections.abc import Callable
from typing import NamedTuple

from swarmpulse.schemas.report import PeerState
from swarmpulse.swarm.control.orders import Halt


class Instructions(NamedTuple):
    """What the swarm wants of the loop at one moment."""

    halt: Halt | None = None
    hold: str | None = None
    """Why the loop must wait."""
    checkpoint_request: int = 0
    """The number of the checkpoint request that has yet to be met."""
    time_waited: float = 0.0
    """Seconds so far that steps spent waiting for the swarm instead of computing."""


class LoopState(NamedTuple):
    """What the loop is doing, for the swarm to see."""

    state: PeerState = "syncing"
    hold: str | None = None
    checkpoint_saved: int = 0


class SwarmLink:
    """A controller's connection to a swarm. This base class does nothing, and serves a loop that is in no swarm.

    Only `instructions` may be called outside the training thread.
    """

    def instructions(self) -> Instructions:
        return Instructions()

    def update(self, loop: LoopState) -> None:
        """Called between steps, once the loop has acted on the instructions."""

    def meet_ranks(self) -> None:
        """Called when the process turns out to be one of several ranks."""

    def wind_up(self, cut_short: Callable[[], bool]) -> None:
        """The loop has taken its last step, on every rank. When this returns, the model holds the weights to save."""

    def run_out(self, cut_short: Callable[[], bool]) -> Halt | None:
        """The loop is closing with no cause to stop. Returns a failure if all that it has computed was in vain."""
        return None

    def finish(self, halt: Halt) -> None:
        """Training has ended. When this returns, the model holds the weights to save."""

    def leave(self, halt: Halt | None, cut_short: Callable[[], bool]) -> None:
        """The last call. It may wait for the swarm until `cut_short` says otherwise."""
