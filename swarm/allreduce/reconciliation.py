"""What a peer of an all-reduce run does when its step differs from the other peers'."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from swarmpulse.schemas.status import Standing

FAR_AHEAD = 2


class Member(NamedTuple):
    """What a peer tells its averaging group."""

    step: int
    serves: bool
    """Whether its weights can be downloaded. A client's cannot."""


class Reconciliation(NamedTuple):
    action: Literal["proceed", "catch_up", "abandon"]
    step: int
    """The group's step."""
    in_step: bool = True
    """Whether all members will join the round that averages the weights."""


def reconcile(own_step: int, group: Sequence[Member]) -> Reconciliation:
    """Follow the group's furthest member that can send its weights. Steps can differ, as matchmaking ignores them.

    A client that took a step or two alone goes back to the group's step, and weight averaging blends its work in.
    """
    latest = max((member.step for member in group if member.serves), default=None)
    if latest is None:
        return Reconciliation("proceed", own_step)
    if latest > own_step:
        return Reconciliation("catch_up", latest)
    if own_step > latest + FAR_AHEAD:
        return Reconciliation("abandon", latest)
    return Reconciliation("proceed", latest, all(latest <= member.step <= latest + FAR_AHEAD for member in group))


def starting_point(
    own_step: int, run: Standing, *, start_over: bool
) -> Literal["train", "download", "rewind", "refuse"]:
    """How a peer that has already tried to download the run's weights should start."""
    if run.model_step is None or own_step >= run.model_step:
        return "train"
    if run.holders or (run.kept_copy is not None and run.kept_copy.step > own_step):
        return "download"
    if run.other_trainers and run.model_step <= own_step + FAR_AHEAD:
        return "train"  # the others are clients, and will go back to our step
    return "rewind" if own_step > 0 or start_over else "refuse"
