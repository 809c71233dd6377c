"""The run's loss: the plain weighted mean, less what no honest peer would report.

Honest losses differ widely. One hard batch, or a latecomer with a model of its own, can be many times the median. So a
loss is left out at once only if it is absurd, and otherwise only after it has stayed far above the others'.
"""

from collections.abc import Mapping, Sequence, Set
from operator import mul
from statistics import median

from swarmpulse.schemas.ledger import LOSSES_KEPT
from swarmpulse.swarm.metrics.account import Account
from swarmpulse.swarm.metrics.consensus import QUORUM, far_above

_OUTLIER_SPREADS = 8  # median absolute deviations: about five standard deviations
_LEAST_GAP = 1.0
_ABSURD_RATIO = 10
_ABSURD_GAP = 15.0  # more than the cross-entropy of a guess among a million classes
_BAND_SPREADS = 2
_BAND_SHARE = 0.1
_LONGEST_WINDOW = 10  # report periods


def training_loss(
    voters: Sequence[Account], step: int | None, unbelieved: Set[str], ratio: float
) -> tuple[float | None, set[str]]:
    """The run's loss, and the peers to flag. The `unbelieved` stay out of the mean, but help to judge the others."""
    losses = {each.id: loss for each in voters if (loss := each.row.loss) is not None}
    weights = {each.id: each.weight for each in voters if each.id in losses}
    heavy = far_above(weights, ratio)
    inflated = {each.id for each in voters if each.overclaims or (each.id in heavy and _outweighs_its_rate(each))}
    high = {each.id for each in _lastingly_high(voters) if not is_behind(each.row.step, step)}
    loss, outliers = mean_loss(losses, weights, unbelieved | high, inflated)
    if outliers:
        outliers -= {each.id for each in voters if is_behind(each.row.step, step) and losses.get(each.id, 0) > 0}
    return loss, outliers | high


def is_behind(own_step: int | None, step: int | None) -> bool:
    """Whether a peer is under half the run's step. Its model is its own or stale, so its loss is not comparable."""
    return 2 * (own_step or 0) < (step or 0)


def mean_loss(
    losses: Mapping[str, float], weights: Mapping[str, int], left_out: Set[str], inflated: Set[str]
) -> tuple[float | None, set[str]]:
    """The weighted mean without absurd losses, and who reported those.

    Weights are claims too. If some are `inflated`, the mean is held within a narrow band around the median.
    """
    if not losses:
        return None, set()
    middle = median(losses.values())
    spread = median([abs(loss - middle) for loss in losses.values()])
    least = middle - max(_OUTLIER_SPREADS * spread, abs(middle), _LEAST_GAP)
    most = middle + max(_OUTLIER_SPREADS * spread, _ABSURD_RATIO * abs(middle), _ABSURD_GAP)
    outliers = {peer for peer, loss in losses.items() if not least <= loss <= most}
    left_out = outliers | left_out
    believed = {peer: loss for peer, loss in losses.items() if peer not in left_out} if left_out else losses
    if not believed:
        return middle, outliers
    shares = list(map(weights.__getitem__, believed))
    mean = sum(map(mul, believed.values(), shares)) / sum(shares)
    band = max(_BAND_SPREADS * spread, _BAND_SHARE * abs(middle))
    side = 1 if mean > middle else -1
    dragging = {peer for peer in inflated if peer in believed and side * (believed[peer] - middle) > band}
    if len(losses) < QUORUM or not dragging or abs(mean - middle) <= band:
        return mean, outliers
    return middle + side * band, outliers | dragging


def _outweighs_its_rate(account: Account) -> bool:
    rate = account.claimed_rates[0]
    return 0 < rate * _LONGEST_WINDOW * account.latest.report.period < account.weight


def _lastingly_high(voters: Sequence[Account]) -> list[Account]:
    """The peers whose lowest recent loss is far above the typical peer's highest."""
    recent = [each.latest.losses for each in voters if each.latest.losses]
    if len(recent) < QUORUM:
        return []
    tops = list(map(max, recent))
    middle = median(tops)
    if max(tops) <= middle + _LEAST_GAP:
        return []
    spread = median([abs(top - middle) for top in tops])
    ceiling = middle + max(_OUTLIER_SPREADS * spread, abs(middle), _LEAST_GAP)
    return [each for each in voters if len(each.latest.losses) == LOSSES_KEPT and min(each.latest.losses) > ceiling]
