"""What becomes of a computed sample: it is in the model, on its way there, or dropped for one of these causes."""

from collections.abc import Mapping
from typing import Annotated

from pydantic import Field

from swarmpulse.schemas.base import Count, Message

DROP_CAUSES = {
    "stale": "the swarm had moved on too far since they were computed",
    "ended": "the run ended before they were in a step",
    "left": "their peer left, or was killed, before it had sent them",
    "undone": "a rollback, a takeover or a damaged file undid their step",
    "dealt_again": "their data had gone to another peer meanwhile",
    "newcomer": "a new peer counts for half a step at most",
    "too_many": "one update counts for two steps at most",
    "non_finite": "their gradients were not finite",
    "failed_checks": "they failed the coordinator's checks",
    "banned": "the organiser has banned their peer",
    "refused": "the coordinator could not read them",
}


class Work(Message):
    """A peer's own account of the samples that it has computed in one launch. Each is in exactly one field."""

    delivered: Count = 0
    """The samples that a sparse run's coordinator, or an all-reduce step, has taken."""
    held: Count = 0
    dropped: Annotated[dict[Annotated[str, Field(pattern=r"^[a-z_]{1,16}$")], Count], Field(max_length=16)] = {}


def causes_in_words(dropped: Mapping[str, int]) -> str:
    """The counts of dropped samples with their causes, as one phrase, largest first."""
    causes = sorted(dropped, key=lambda cause: -dropped[cause])
    return "; ".join(f"{dropped[cause]:,} because {DROP_CAUSES.get(cause, cause)}" for cause in causes)
