"""A status for an observer, who reads the reports but has no ledger of earlier ones."""

from collections.abc import Container
from dataclasses import replace

from swarmpulse.schemas.checks import FAILED_CHECKS
from swarmpulse.schemas.status import PeerStatus, RunStatus, Summary
from swarmpulse.swarm.metrics.credit import with_failed_checks
from swarmpulse.swarm.metrics.ledger import total
from swarmpulse.swarm.metrics.plausibility import IMPLAUSIBLE_FLAGS
from swarmpulse.swarm.metrics.progress import GONE, by_contribution

MAX_LISTED_PEERS = 64
_MAX_IMPLAUSIBLE = 16
_LARGEST_STATUS = 97_000  # bytes, so that it fits in a record
_DOUBTS = {*IMPLAUSIBLE_FLAGS, FAILED_CHECKS}
_SETTLED = ("samples_accepted", "samples_delivered", "samples_pending", "samples_dropped")


def summarise(status: RunStatus, instance: str, launch: str | None = None) -> Summary:
    implausible = [peer for peer in status.peers[MAX_LISTED_PEERS:] if peer.flags and set(peer.flags) & _DOUBTS]
    peers = status.peers[: MAX_LISTED_PEERS - min(len(implausible), _MAX_IMPLAUSIBLE)] + implausible[:_MAX_IMPLAUSIBLE]
    peers = [replace(peer, user_metrics=None) for peer in peers]  # observers read those from the reports
    listed = status.model_copy(update={"peers": peers})
    while listed.peers and len(listed.model_dump_json(exclude_none=True).encode()) > _LARGEST_STATUS:
        listed = status.model_copy(update={"peers": listed.peers[:-4]})
    return Summary(instance=instance, launch=launch, status=listed)


def add_history(seen: RunStatus, kept: RunStatus, banned: Container[str] = ()) -> RunStatus:
    """Complete what the DHT shows now with the coordinator's totals, which include launches that have expired.

    Each is a lower bound on the truth, so the larger one is taken. But only the coordinator has watched the counters
    rise, so a peer that it flags as implausible keeps the coordinator's row.
    """
    peers = {peer.id: peer for peer in seen.peers}
    barred = [old for old in kept.peers if old.id in banned]  # banned since the summary was signed
    for old in kept.peers:
        if old.id in banned or set(old.flags) & set(IMPLAUSIBLE_FLAGS):
            peers |= {} if old.id in banned else {old.id: old}
            continue
        gone = replace(old, state=old.state if old.state in GONE else "lost", samples_per_second=None, activity=None)
        peer = peers.get(old.id, gone)
        samples = max(peer.samples_total, old.samples_total)
        tokens = _larger(peer.tokens_total, old.tokens_total)
        peers[old.id] = replace(
            peer, samples_total=samples, tokens_total=tokens, **{name: getattr(old, name) for name in _SETTLED}
        )
    samples = kept.samples_total - sum(old.samples_total for old in barred)
    tokens = kept.tokens_total and kept.tokens_total - sum(old.tokens_total or 0 for old in barred)
    completed = seen.model_copy(
        update={
            "step": kept.step if seen.step is None else seen.step,
            "model_step": kept.model_step if seen.model_step is None else seen.model_step,
            "loss": kept.loss if seen.loss is None else seen.loss,
            **({} if seen.eval_loss is not None else kept.model_dump(include={"eval_loss", "eval_perplexity"})),
            **kept.model_dump(include={"eta_seconds", "eta_range"}),  # for the range's proportions
            "expected_rates": kept.expected_rates if kept.coordinator_alive else {},
            **{name: getattr(kept, name) for name in ("held_out", "passes", "samples_accepted", "tokens_accepted")},
            **{name: getattr(kept, name) for name in ("samples_pending", "samples_dropped", "alerts", "warnings")},
            "open_round": kept.open_round,
            "coordinator_alive": kept.coordinator_alive,
            "duplicate_coordinator": kept.duplicate_coordinator,
            "user_metrics": seen.user_metrics or kept.user_metrics,
            "totals_estimated": seen.totals_estimated or kept.totals_estimated,
            "samples_total": max(samples, sum(peer.samples_total for peer in peers.values())),
            "tokens_total": _larger(tokens, total(peer.tokens_total for peer in peers.values())),
            "peers": _ranked(list(peers.values()), by_steps=kept.samples_accepted is not None),
        }
    )
    return with_failed_checks(completed, {old.id for old in kept.peers if FAILED_CHECKS in old.flags})


def _ranked(peers: list[PeerStatus], *, by_steps: bool) -> list[PeerStatus]:
    """Sort by credit. With `by_steps`, peers that the summary omits come last: they have fewer accepted samples."""
    return sorted(by_contribution(peers), key=lambda peer: by_steps and peer.samples_accepted is None)


def _larger(one: int | None, other: int | None) -> int | None:
    return max((count for count in (one, other) if count is not None), default=None)
