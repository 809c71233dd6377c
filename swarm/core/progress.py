"""From the ledger to the figures that people see. docs/security.md states what they guarantee."""

from collections import defaultdict
from collections.abc import Iterable
from statistics import median
from typing import Any

from swarmpulse.schemas.report import RUN_PAUSED, LocalMetrics, Report, perplexity_of
from swarmpulse.schemas.spec import DEFAULT_REPORT_PERIOD, DEFAULT_SPEED_RATIO, RunSpec
from swarmpulse.schemas.status import PeerStatus, RunStatus
from swarmpulse.swarm.core.consensus import far_above, mean_loss, reached_by_majority
from swarmpulse.swarm.core.doubt import DOUBTS, doubted
from swarmpulse.swarm.core.eta import progress_and_eta
from swarmpulse.swarm.core.health import troubled
from swarmpulse.swarm.core.ledger import Account, Ledger, is_stock, total
from swarmpulse.swarm.core.orders import Orders

GONE = ("left", "lost")
LATELY = 15 * 60.0
STOCK_FLAGS = ["cannot_obey", "estimated_total"]
_MAX_METRIC_NAMES = 16
_STEP_RATIO = 1000


def fold(ledger: Ledger, previous: RunStatus, orders: Orders, now: float) -> RunStatus:
    """The run's figures at `now`. Step and loss keep their `previous` values while nobody can vote on them."""
    spec = orders.spec
    banned, ratio = (set(spec.banned), spec.max_speed_ratio) if spec else (set(), DEFAULT_SPEED_RATIO)
    accounts = [account for account in ledger if account.latest.peer_id not in banned]
    flags = _doubts(accounts, spec, now)
    unbelieved = set().union(*(flags[doubt] for doubt in DOUBTS))
    absurd = _absurd_steps(accounts, now)
    voters = _voters(accounts, orders, now)
    metrics = {peer: report.metrics for peer, report in voters.items() if report.metrics}
    steps = {peer: each.step for peer, each in metrics.items()}
    step = reached_by_majority(list(steps.values()))
    if any(steps.get(peer) == step for peer in absurd):
        step = reached_by_majority([each for peer, each in steps.items() if peer not in absurd])
    if step is None or (orders.stop and previous.step is not None and step < previous.step):
        step = previous.step
    flags["step_outlier"] = absurd | far_above(steps, _STEP_RATIO, floor=1)
    loss, flags["loss_outlier"] = _loss(metrics, unbelieved)
    training = {peer: report for peer, report in voters.items() if report.state == "training"}
    rates, flags["speed_outlier"] = _rates(training, unbelieved, ratio)
    flags |= troubled(training, step, rates["steps_per_second"])
    peers = [_describe(account, flags, account.latest.peer_id not in unbelieved, now) for account in accounts]
    return previous.model_copy(
        update={
            "step": step,
            "loss": previous.loss if loss is None else loss,
            **rates,
            "samples_total": sum(peer.samples_total for peer in peers),
            "tokens_total": total(peer.tokens_total for peer in peers),
            "totals_estimated": any(is_stock(peer.id) for peer in peers),
            **_evaluation(voters),
            **_user_metrics(voters),
            "active_peers": sum(peer.state not in GONE for peer in peers),
            "flagged": {flag: len(flagged) for flag, flagged in flags.items() if flagged},
            "banned": len(banned),
            "updated_at": now,
            "peers": by_contribution(peers),
        }
    )


def with_orders(status: RunStatus, orders: Orders, now: float) -> RunStatus:
    """Add what follows from the spec and the decisions: state, reason, deadline, progress and ETA."""
    if orders.spec is None:
        return status
    state, reason = orders.run_state(now)
    progress, eta = progress_and_eta(orders.spec, orders.last_step, status)
    if orders.stop is not None and orders.stop.cause == "target":
        progress, eta = 1.0, 0.0
    elif state != "running":
        eta = None
    changes: dict[str, Any] = {"state": state, "reason": reason, "progress": progress, "eta_seconds": eta}
    changes["stop_at_step"] = orders.planned_stop.at_step if orders.planned_stop else None
    return status.model_copy(update={**changes, "deadline": orders.spec.deadline})


def by_contribution(peers: Iterable[PeerStatus]) -> list[PeerStatus]:
    return sorted(peers, key=lambda peer: (-peer.samples_total, peer.id))


def _doubts(accounts: list[Account], spec: RunSpec | None, now: float) -> dict[str, set[str]]:
    if spec is None:
        return doubted(accounts, DEFAULT_SPEED_RATIO, 0.0, DEFAULT_REPORT_PERIOD)
    # An ended run stops ageing, so that waiting makes no claim believable.
    end = min(now, max((account.latest.heard_at for account in accounts), default=now))
    return doubted(accounts, spec.max_speed_ratio, max(0.0, end - spec.started_at), spec.report_period)


def _absurd_steps(accounts: list[Account], now: float) -> set[str]:
    """Judged by all who were here lately: a liar must not be believed for being the only one who is training."""
    lately = (account.latest for account in accounts if now - account.latest.heard_at <= LATELY)
    steps = {launch.peer_id: launch.report.metrics.step for launch in lately if launch.report.metrics}
    return far_above(steps, _STEP_RATIO, floor=_STEP_RATIO)


def _voters(accounts: list[Account], orders: Orders, now: float) -> dict[str, Report]:
    """Those who train, or whom the run's own pause or stop has halted.

    If all are gone, the last to leave vote: a run that ended unseen still gets its last step.
    """
    states = [(account, account.state(now)) for account in accounts if account.latest.report.metrics]
    ended_at = orders.stop.issued_at if orders.stop else None
    if all(state in GONE for _, state in states):
        last = max((account.latest.heard_at for account, _ in states), default=now)
        ended_at = min(last, ended_at or last)
    return {
        account.latest.peer_id: account.latest.report
        for account, state in states
        if state in ("training", "stopping")
        or (state == "paused" and account.latest.report.pause_reason == RUN_PAUSED)
        or (state == "left" and ended_at is not None and account.is_recent(ended_at))
    }


def _loss(metrics: dict[str, LocalMetrics], unbelieved: set[str]) -> tuple[float | None, set[str]]:
    losses = {peer: loss for peer, each in metrics.items() if (loss := each.mean_loss) is not None}
    # A peer that reports no sample counts weighs by its batches.
    weights = {
        peer: each.samples_accumulated or each.mini_steps for peer, each in metrics.items() if peer not in unbelieved
    }
    return mean_loss(losses, weights)


def _rates(training: dict[str, Report], unbelieved: set[str], ratio: float) -> tuple[dict[str, float | None], set[str]]:
    samples = {
        peer: rate for peer, each in training.items() if each.metrics and (rate := each.metrics.samples_per_second)
    }
    tokens = {peer: each.tokens_per_second for peer, each in training.items() if each.tokens_per_second}
    outliers = far_above(samples, ratio) | far_above(tokens, ratio)
    left_out = outliers | unbelieved
    rates = {
        "steps_per_second": reached_by_majority(
            [each.steps_per_second for each in training.values() if each.steps_per_second]
        ),
        "samples_per_second": sum(rate for peer, rate in samples.items() if peer not in left_out) or None,
        "tokens_per_second": sum(rate for peer, rate in tokens.items() if peer not in left_out) or None,
    }
    return rates, outliers


def _evaluation(voters: dict[str, Report]) -> dict[str, float | None]:
    """Perplexity follows from the mean loss: a mean of perplexities would be another number."""
    latest = {peer: report.evaluation for peer, report in voters.items() if report.evaluation}
    weights = {peer: each.samples or 1 for peer, each in latest.items()}
    loss, _ = mean_loss({peer: each.loss for peer, each in latest.items()}, weights)
    return {} if loss is None else {"eval_loss": loss, "eval_perplexity": perplexity_of(loss)}


def _user_metrics(voters: dict[str, Report]) -> dict[str, dict[str, float]]:
    """The median of each of the most widely reported names: nothing is known about their scale."""
    values = defaultdict(list)
    for report in voters.values():
        for name, value in (report.user_metrics or {}).items():
            values[name].append(value)
    names = sorted(values, key=lambda name: (-len(values[name]), name))[:_MAX_METRIC_NAMES]
    return {"user_metrics": {name: median(values[name]) for name in sorted(names)}} if names else {}


def _describe(account: Account, flags: dict[str, set[str]], believed: bool, now: float) -> PeerStatus:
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
        samples_total=account.samples if believed else 0,
        tokens_total=account.tokens if believed else None,
        last_report_at=account.latest.heard_at,
        invited_as=report.admission.grant.name if report.admission else None,
        failed_rounds=report.averaging.failed_rounds if report.averaging else None,
        obeyed=report.obeyed,
        saved=report.saved,
        flags=[flag for flag, flagged in flags.items() if peer_id in flagged] + STOCK_FLAGS * is_stock(peer_id),
    )
