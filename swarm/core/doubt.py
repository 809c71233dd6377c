"""Whose counters are not believed.

A liar cannot be told from a fast peer, so all that can be done is to bound how fast a peer may be: `max_speed_ratio`
times the median peer. The ledger keeps claims and this module judges them afresh each time, so a liar who came first is
found out later, and a higher ratio gives a wronged peer all its credit back.
"""

from collections.abc import Sequence
from statistics import median

from swarmpulse.swarm.core.consensus import QUORUM
from swarmpulse.swarm.core.ledger import Account
from swarmpulse.swarm.core.meter import HORIZON_IN_PERIODS

DOUBTS = ("counter_jumped", "counter_went_back")


def doubted(accounts: Sequence[Account], ratio: float, run_age: float, report_period: float) -> dict[str, set[str]]:
    """The peers with each of `DOUBTS`."""
    jumped = set()
    samples, tokens = [each.samples for each in accounts], [each.tokens or 0 for each in accounts]
    for counter, counts in enumerate((samples, tokens)):
        workers = [(account, count) for account, count in zip(accounts, counts, strict=True) if count]
        if len(workers) < QUORUM:
            continue
        # A peer knows no rate before its second batch.
        pace = median(account.claimed_rates[counter] or count / report_period for account, count in workers)
        # The median total stands in where peers were training long before the run was created.
        typical = max(pace * (run_age + HORIZON_IN_PERIODS * report_period), median(count for _, count in workers))
        jumped |= {
            account.latest.peer_id
            for account, count in workers
            if count > ratio * typical or account.seen_rates[counter] > ratio * pace
        }
    return dict(zip(DOUBTS, (jumped, {each.latest.peer_id for each in accounts if each.went_back}), strict=True))
