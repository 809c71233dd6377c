"""From the ledger to the figures that people see."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import compress
from statistics import median
from typing import Any

from swarmpulse.schemas.report import LocalMetrics, Report, perplexity_of
from swarmpulse.schemas.status import PeerStatus, RunStatus
from swarmpulse.swarm.core.consensus import far_above, loss_outliers, reached_by_majority
from swarmpulse.swarm.core.eta import progress_and_eta
from swarmpulse.swarm.core.ledger import Account, Ledger, is_stock, total
from swarmpulse.swarm.core.orders import Orders

GONE = ("left", "lost")
STOCK_FLAGS = ["cannot_obey", "estimated_total"]
_MAX_METRIC_NAMES = 16


def fold(ledger: Ledger, previous: RunStatus, now: float) -> RunStatus:
    """The run's figures at `now`. Step and loss keep their `previous` values while nobody can vote on them."""
    voters = _voters(ledger, now)
    metrics = {peer: report.metrics for peer, report in voters.items() if report.metrics}
    flags = _flag(voters, metrics)
    step = reached_by_majority([each.step for each in metrics.values()])
    doubted = flags["loss_outlier"] | flags["weight_outlier"]
    loss = _weighted_loss(each for peer, each in metrics.items() if peer not in doubted)
    working = [
        report for peer, report in voters.items() if report.state == "training" and peer not in flags["speed_outlier"]
    ]
    peers = [_describe(account, flags, now) for account in ledger]
    return previous.model_copy(
        update={
            "step": previous.step if step is None else step,
            "loss": previous.loss if loss is None else loss,
            "steps_per_second": reached_by_majority(
                [each.steps_per_second for each in working if each.steps_per_second]
            ),
            "samples_per_second": sum(each.metrics.samples_per_second for each in working if each.metrics) or None,
            "tokens_per_second": sum(each.tokens_per_second or 0 for each in working) or None,
            "samples_total": sum(peer.samples_total for peer in peers),
            "tokens_total": total(peer.tokens_total for peer in peers),
            "totals_estimated": any(is_stock(peer.id) for peer in peers),
            **_evaluation(voters),
            **_user_metrics(voters),
            "active_peers": sum(peer.state not in GONE for peer in peers),
            "updated_at": now,
            "peers": by_contribution(peers),
        }
    )


def with_orders(status: RunStatus, orders: Orders, now: float) -> RunStatus:
    """Add what follows from the spec and the last decision: state, reason, deadline, progress and ETA."""
    if orders.spec is None:
        return status
    state, reason = orders.run_state(now)
    progress, eta = progress_and_eta(orders.spec, status, status.updated_at)
    if orders.stop is not None and orders.stop.cause == "target":
        progress, eta = 1.0, 0.0
    elif state != "running":
        eta = None
    changes: dict[str, Any] = {"state": state, "reason": reason, "progress": progress, "eta_seconds": eta}
    return status.model_copy(update={**changes, "deadline": orders.spec.deadline})


def by_contribution(peers: Iterable[PeerStatus]) -> list[PeerStatus]:
    return sorted(peers, key=lambda peer: (-peer.samples_total, peer.id))


def _voters(ledger: Ledger, now: float) -> dict[str, Report]:
    """The training peers or, if all are gone, the last to leave: a run that ended unseen still gets its last step."""
    accounts = [account for account in ledger if account.latest.report.metrics]
    states = [account.state(now) for account in accounts]
    if all(state in GONE for state in states):
        end = max((account.latest.heard_at for account in accounts), default=now)
        voting = [state == "left" and account.is_recent(end) for account, state in zip(accounts, states, strict=True)]
    else:
        voting = [state in ("training", "stopping") for state in states]
    return {account.latest.peer_id: account.latest.report for account in compress(accounts, voting)}


def _flag(voters: dict[str, Report], metrics: dict[str, LocalMetrics]) -> dict[str, set[str]]:
    losses = {peer: each.mean_loss for peer, each in metrics.items() if each.mean_loss is not None}
    sample_rates = {peer: each.samples_per_second for peer, each in metrics.items() if each.samples_per_second}
    token_rates = {peer: report.tokens_per_second for peer, report in voters.items() if report.tokens_per_second}
    return {
        "step_outlier": far_above({peer: each.step for peer, each in metrics.items()}),
        "loss_outlier": loss_outliers(losses),
        "weight_outlier": far_above({peer: each.samples_accumulated for peer, each in metrics.items()}),
        "speed_outlier": far_above(sample_rates) | far_above(token_rates),
    }


def _weighted_loss(windows: Iterable[LocalMetrics]) -> float | None:
    # A peer that reports no sample counts weighs by its batches.
    pairs = [
        (each.mean_loss, each.samples_accumulated or each.mini_steps) for each in windows if each.mean_loss is not None
    ]
    return _weighted_mean(pairs)


def _evaluation(voters: dict[str, Report]) -> dict[str, float | None]:
    """Perplexity follows from the mean loss: a mean of perplexities would be another number."""
    latest = {peer: report.evaluation for peer, report in voters.items() if report.evaluation}
    outliers = loss_outliers({peer: each.loss for peer, each in latest.items()})
    loss = _weighted_mean([(each.loss, each.samples or 1) for peer, each in latest.items() if peer not in outliers])
    return {} if loss is None else {"eval_loss": loss, "eval_perplexity": perplexity_of(loss)}


def _user_metrics(voters: dict[str, Report]) -> dict[str, dict[str, float]]:
    """The median of each of the most widely reported names: nothing is known about their scale."""
    values = defaultdict(list)
    for report in voters.values():
        for name, value in (report.user_metrics or {}).items():
            values[name].append(value)
    names = sorted(values, key=lambda name: (-len(values[name]), name))[:_MAX_METRIC_NAMES]
    return {"user_metrics": {name: median(values[name]) for name in sorted(names)}} if names else {}


def _weighted_mean(pairs: list[tuple[float, int]]) -> float | None:
    return sum(value * weight for value, weight in pairs) / sum(weight for _, weight in pairs) if pairs else None


def _describe(account: Account, flags: dict[str, set[str]], now: float) -> PeerStatus:
    peer_id, report, state = account.latest.peer_id, account.latest.report, account.state(now)
    metrics = report.metrics
    return PeerStatus(
        id=peer_id,
        name=report.name,
        state=state,
        pause_reason=report.pause_reason if state == "paused" else None,
        ending=report.ending,
        device=report.device,
        step=metrics.step if metrics else None,
        loss=metrics.mean_loss if metrics else None,
        samples_per_second=metrics.samples_per_second or None if metrics and state == "training" else None,
        samples_total=account.samples,
        tokens_total=account.tokens,
        obeyed=report.obeyed,
        flags=[flag for flag, flagged in flags.items() if peer_id in flagged] + STOCK_FLAGS * is_stock(peer_id),
    )
