"""Finding the peers whose counters are implausible.

A liar cannot be told from a fast peer, so all that can be done is to bound how fast a peer may be: `max_speed_ratio`
times the median peer. The ledger keeps claims and this module judges them afresh each time, so a liar who came first is
found out later, and a higher ratio gives a wronged peer all its credit back.
"""

from collections.abc import Sequence
from operator import attrgetter
from statistics import median, median_low

from swarmpulse.swarm.metrics.account import Account
from swarmpulse.swarm.metrics.consensus import QUORUM
from swarmpulse.swarm.metrics.meter import HORIZON_IN_PERIODS

IMPLAUSIBLE_FLAGS = ("counter_jumped", "counter_went_back")


def implausible(accounts: Sequence[Account], ratio: float, run_age: float, report_period: float) -> dict[str, set[str]]:
    """The peers with each of `IMPLAUSIBLE_FLAGS`."""
    jumped = set()
    for counter, read in enumerate([attrgetter("samples"), attrgetter("tokens")]):
        workers = list(filter(read, accounts))
        if len(workers) < QUORUM:
            continue
        counts = list(map(read, workers))
        # A peer knows no rate before its second batch, and one batch says nothing of how fast others may be.
        timed = [each for each in workers if each.claimed_rates[counter]]
        middle = median if len(timed) >= QUORUM else median_low
        pace = middle([each.claimed_rates[counter] for each in timed]) if timed else median(counts) / report_period
        typical = pace * (run_age + HORIZON_IN_PERIODS * report_period)
        if max(counts) > ratio * typical:
            # The median total stands in where peers were training long before the run was created.
            most = ratio * max(typical, middle(map(read, timed or workers)))
            jumped |= {each.id for each, count in zip(workers, counts, strict=True) if count > most}
        jumped |= {each.id for each in workers if each.seen_rates[counter] > ratio * pace}
    return dict(zip(IMPLAUSIBLE_FLAGS, (jumped, {each.id for each in accounts if each.went_back}), strict=True))
