"""From the ledger to the figures that people see. docs/security.md states what they guarantee."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from operator import attrgetter
from statistics import median
from typing import Any

from swarmpulse.schemas.report import MAX_USER_METRICS, RUN_PAUSED, Report, perplexity_of
from swarmpulse.schemas.spec import DEFAULT_REPORT_PERIOD, DEFAULT_SPEED_RATIO, RunSpec
from swarmpulse.schemas.status import PeerStatus, RunStatus
from swarmpulse.swarm.control.orders import Orders
from swarmpulse.swarm.metrics.account import Account, is_stock
from swarmpulse.swarm.metrics.consensus import far_above, reached_by_majority
from swarmpulse.swarm.metrics.eta import progress_and_eta
from swarmpulse.swarm.metrics.health import troubled
from swarmpulse.swarm.metrics.ledger import Ledger, total
from swarmpulse.swarm.metrics.loss import is_behind, mean_loss, training_loss
from swarmpulse.swarm.metrics.plausibility import IMPLAUSIBLE_FLAGS, implausible

GONE = ("left", "lost")
LATELY = 15 * 60.0
_STEP_RATIO = 1000
_UNKNOWN: dict[str, Any] = {"step": None, "loss": None, "eval_loss": None, "eval_perplexity": None, "user_metrics": {}}


def aggregate(ledger: Ledger, previous: RunStatus, orders: Orders, now: float) -> RunStatus:
    """The run's figures at `now`. Step and loss keep their `previous` values while nobody can vote on them."""
    spec = orders.spec
    banned, ratio = (set(spec.banned), spec.max_speed_ratio) if spec else (set(), DEFAULT_SPEED_RATIO)
    if previous.banned != len(banned):  # the previous figures may have come from a peer that is now banned
        previous = previous.model_copy(update=_UNKNOWN)
    accounts = [each for each in ledger if each.id not in banned] if banned else list(ledger)
    present = [each for each in accounts if now <= each.overdue_at and each.row.state != "left"]
    flags = _implausible(accounts, spec, now)
    unbelieved = set().union(*(flags[flag] for flag in IMPLAUSIBLE_FLAGS))

    candidates = _candidates(accounts, present, orders, previous.step)
    fresh = [each for each in candidates if not each.row.rested]
    voters = fresh or [each for each in candidates if _is_up_to_date(each, previous.step)]
    step, flags["step_outlier"] = _step(accounts, voters, now)
    if step is None or (orders.stop and previous.step is not None and step < previous.step):
        step = previous.step
    coordinator_steps = spec is not None and spec.task.coordinator_steps
    if coordinator_steps:  # the coordinator knows the step, so there is nothing to vote on
        model_step = previous.model_step
        step = model_step if model_step or step is not None else None
    else:
        model_step = _model_step(voters, previous)
    loss, flags["loss_outlier"] = training_loss(voters, step, unbelieved, ratio)
    loss = previous.loss if loss is None else loss
    if spec and spec.rollback and not present and any((each.row.step or 0) > (step or 0) for each in voters):
        loss = None  # the last loss belongs to steps that the rollback has undone
    training = [each for each in candidates if each.row.state == "training"]
    rates, flags["speed_outlier"] = _rates(training, unbelieved, ratio)
    pace = rates["steps_per_second"]
    # The coordinator's own step is newer than any report, and only the pace tells by how much.
    flags |= troubled(
        [each for each in training if not each.row.rested], step if pace or not coordinator_steps else None, pace
    )

    flagged = set().union(*flags.values())
    peers = [
        each.row
        if each.id not in flagged and (now <= each.overdue_at or each.row.state == "left")
        else _amended(each, flags, each.id not in unbelieved, now)
        for each in accounts
    ]
    extras = {each.id: each.latest.report for each in voters if each.unusual}
    return previous.model_copy(
        update={
            "step": step,
            "model_step": model_step,
            "loss": loss,
            **rates,
            "samples_total": sum(map(attrgetter("samples_total"), peers)),
            "tokens_total": total(map(attrgetter("tokens_total"), peers)),
            "totals_estimated": any(is_stock(peer.id) for peer in peers if peer.flags),
            **_evaluation(extras, ratio),
            **_user_metrics(extras),
            "active_peers": len(present),
            "flagged": {flag: len(each) for flag, each in flags.items() if each},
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
    progress, eta = progress_and_eta(orders, status)
    if orders.stop is not None and orders.stop.cause == "target":
        progress = 1.0
        eta = 0.0
    elif state != "running":
        eta = None
    changes: dict[str, Any] = {"state": state, "reason": reason, "progress": progress, "eta_seconds": eta}
    if (span := status.eta_range) is not None:
        scale = eta / status.eta_seconds if eta and status.eta_seconds else None
        changes["eta_range"] = scale and (scale * span[0], scale * span[1])
    changes["stop_at_step"] = orders.planned_stop.at_step if orders.planned_stop else None
    return status.model_copy(update={**changes, "deadline": orders.spec.deadline})


def by_contribution(peers: Iterable[PeerStatus]) -> list[PeerStatus]:
    """The peers by credit, highest first. Ties keep their order."""
    return sorted(peers, key=attrgetter("credit"), reverse=True)


def votes(peer: PeerStatus) -> bool:
    return _takes_part(peer) and not peer.rested


def _takes_part(peer: PeerStatus) -> bool:
    return peer.state in ("training", "stopping") or peer.pause_reason == RUN_PAUSED


def _is_up_to_date(account: Account, step: int | None) -> bool:
    return (account.row.step or 0) >= (step or 0)


def _implausible(accounts: list[Account], spec: RunSpec | None, now: float) -> dict[str, set[str]]:
    if spec is None:
        return implausible(accounts, DEFAULT_SPEED_RATIO, 0.0, DEFAULT_REPORT_PERIOD)
    # An ended run stops ageing, so that waiting makes no claim believable.
    end = min(now, max(map(attrgetter("heard_at"), accounts), default=now))
    return implausible(accounts, spec.max_speed_ratio, max(0.0, end - spec.started_at), spec.period)


def _candidates(accounts: list[Account], present: list[Account], orders: Orders, step: int | None) -> list[Account]:
    """The peers that may vote on step and loss: those who train, or whom the run's own pause or stop has halted.

    If all are gone, the last to leave vote: a run that ended unseen still gets its last step. Visitors who left
    far behind its `step` do not.
    """
    started = [each for each in present if each.row.step is not None]
    voters = [each for each in started if _takes_part(each.row)]
    ended_at = orders.stop.issued_at if orders.stop else math.inf
    if started and orders.stop is None:
        return voters
    stepped = [each for each in accounts if each.row.step is not None]
    if not started:
        ended_at = min(ended_at, max((each.heard_at for each in stepped), default=0.0))
    leavers = [each for each in stepped if each.row.state == "left" and ended_at <= each.overdue_at]
    return voters + [each for each in leavers if not is_behind(each.row.step, step)]


def _step(accounts: list[Account], voters: list[Account], now: float) -> tuple[int | None, set[str]]:
    """The step that most voters have reached, and the peers whose steps are absurdly far beyond the others'."""
    # Judged by all who were here lately: a liar must not be believed for being the only one who is training.
    lately = {
        each.id: step for each in accounts if (step := each.row.step) is not None and now - each.heard_at <= LATELY
    }
    absurd = far_above(lately, _STEP_RATIO, floor=_STEP_RATIO)
    steps = {each.id: each.row.step or 0 for each in voters}
    agreed = reached_by_majority(list(steps.values()))
    if any(steps.get(peer) == agreed for peer in absurd):
        agreed = reached_by_majority([each for peer, each in steps.items() if peer not in absurd])
    return agreed, absurd


def _model_step(voters: list[Account], previous: RunStatus) -> int | None:
    steps = [each.row.step or 0 for each in voters if each.unusual and each.latest.report.averaging]
    return reached_by_majority(steps) if steps else previous.model_step


def _rates(training: list[Account], unbelieved: set[str], ratio: float) -> tuple[dict[str, float | None], set[str]]:
    samples = {each.id: rate for each in training if (rate := each.row.samples_per_second)}
    tokens = {each.id: rate for each in training if (rate := each.tokens_per_second)}
    outliers = far_above(samples, ratio) | far_above(tokens, ratio)
    for peer in outliers | unbelieved:
        samples.pop(peer, None)
        tokens.pop(peer, None)
    rates = {
        "steps_per_second": reached_by_majority([rate for each in training if (rate := each.steps_per_second)]),
        "samples_per_second": sum(samples.values()) or None,
        "tokens_per_second": sum(tokens.values()) or None,
    }
    return rates, outliers


def _evaluation(voters: dict[str, Report], ratio: float) -> dict[str, float | None]:
    """The mean evaluation loss and its perplexity, which is not the mean of the peers' perplexities."""
    latest = {peer: report.evaluation for peer, report in voters.items() if report.evaluation}
    weights = {peer: each.samples or 1 for peer, each in latest.items()}
    losses = {peer: each.loss for peer, each in latest.items()}
    loss, _ = mean_loss(losses, weights, set(), inflated=far_above(weights, ratio))
    return {} if loss is None else {"eval_loss": loss, "eval_perplexity": perplexity_of(loss)}


def _user_metrics(voters: dict[str, Report]) -> dict[str, dict[str, float]]:
    """The median of each of the most widely reported custom metrics. Their scale is unknown, so no mean is safe."""
    values = defaultdict(list)
    for report in voters.values():
        for name, value in (report.user_metrics or {}).items():
            values[name].append(value)
    names = sorted(values, key=lambda name: (-len(values[name]), name))[:MAX_USER_METRICS]
    return {"user_metrics": {name: median(values[name]) for name in sorted(names)}} if names else {}


def _amended(account: Account, flags: dict[str, set[str]], believed: bool, now: float) -> PeerStatus:
    """The row of a lost or flagged peer. A lost peer's is cached, since it usually stays lost for long."""
    row = account.row
    if account.state(now) == "lost":
        row = account.lost_row = account.lost_row or replace(
            row, state="lost", pause_reason=None, samples_per_second=None, activity=None
        )
    if own := [flag for flag, flagged in flags.items() if account.id in flagged]:
        row = replace(row, flags=own + row.flags)
    return row if believed else replace(row, samples_total=0, tokens_total=None)
