"""The life cycle of a training loop, and which cause of a stop wins.

    syncing --batch--> training <--hold / go--> paused
       any of these --stop--> stopping --close--> left

A loop that is closed without a stop goes straight to `left`. An event that the table does not list changes nothing.
"""

from collections.abc import Sequence
from typing import Literal

from swarmpulse.schemas.report import PeerState
from swarmpulse.swarm.control.orders import Halt

Event = Literal["batch", "hold", "go", "stop", "close"]

TRANSITIONS: dict[PeerState, dict[Event, PeerState]] = {
    "syncing": {"batch": "training", "hold": "paused", "stop": "stopping", "close": "left"},
    "training": {"hold": "paused", "stop": "stopping", "close": "left"},
    "paused": {"go": "training", "stop": "stopping", "close": "left"},
    "stopping": {"close": "left"},
    "left": {},
}


def after(state: PeerState, event: Event) -> PeerState:
    return TRANSITIONS[state].get(event, state)


def winning_cause(causes: Sequence[Halt]) -> Halt | None:
    """The cause that ends the loop: the first, unless that would allow a save although the loop has since diverged."""
    if not causes or not causes[0].allows_saving:
        return next(iter(causes), None)
    return next((cause for cause in causes if cause.ending == "diverged"), causes[0])


def own_causes(causes: Sequence[Halt]) -> list[Halt]:
    """The causes that concern only this process, not the whole run. They cut an orderly end short."""
    return [cause for cause in causes if not cause.shared]


def urgency(cause: Halt | None, hold: str | None) -> int:
    """How pressing one rank's reason to stop or wait is. All ranks of a job follow the most pressing."""
    if cause is not None:
        return 3 if cause.ending == "diverged" else 2
    return 1 if hold else 0
