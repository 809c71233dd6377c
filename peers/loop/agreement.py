"""One round in which the ranks of a job add up their counts and agree on whether to go on."""

from typing import NamedTuple

from swarmpulse.peers.loop.ranks import Ranks
from swarmpulse.peers.loop.tally import POOL_SIZE, Tally
from swarmpulse.swarm.control.lifecycle import urgency
from swarmpulse.swarm.control.orders import Halt

RANK_GONE = Halt("failed", "another rank has gone")


class Vote(NamedTuple):
    """What one rank has seen, or what all have agreed on."""

    cause: Halt | None
    hold: str | None
    checkpoint_request: int
    closing: bool


def agree(ranks: Ranks, tally: Tally, mine: Vote) -> Vote:
    """Combine all ranks' votes and counts. Every rank must call this; the result is `closing` only if all are."""
    if ranks.size == 1:
        return mine
    urgencies = [0.0] * ranks.size  # one slot per rank, so that the sum acts as an all-gather
    urgencies[ranks.rank] = urgency(mine.cause, mine.hold)
    try:
        sums = ranks.add_up([*tally.take_pool(), mine.closing, mine.checkpoint_request, *urgencies])
        closing, request, *urgencies = sums[POOL_SIZE:]
        cause = None
        hold = None
        if any(urgencies):
            cause, hold = ranks.share((mine.cause, mine.hold), urgencies.index(max(urgencies)))
    except RuntimeError:  # gloo's way of saying that a connection closed
        return Vote(RANK_GONE, None, 0, closing=True)
    tally.add_pooled(sums[:POOL_SIZE])
    if cause is None and 0 < closing < ranks.size:
        cause = Halt("finished", "another rank has finished")
    return Vote(cause, hold, int(request), closing == ranks.size)
