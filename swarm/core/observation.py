"""A status for an observer, who reads the reports but has no ledger of earlier ones."""

from collections.abc import Container
from dataclasses import replace

from swarmpulse.schemas.status import RunStatus, Summary
from swarmpulse.swarm.core.doubt import DOUBTS
from swarmpulse.swarm.core.ledger import total
from swarmpulse.swarm.core.progress import GONE, by_contribution

MAX_LISTED_PEERS = 64
_MAX_DOUBTED = 16


def summarise(status: RunStatus, instance: str) -> Summary:
    doubted = [peer for peer in status.peers[MAX_LISTED_PEERS:] if peer.flags and set(peer.flags) & set(DOUBTS)]
    peers = status.peers[: MAX_LISTED_PEERS - min(len(doubted), _MAX_DOUBTED)] + doubted[:_MAX_DOUBTED]
    listed = status.model_copy(update={"peers": peers})
    return Summary(instance=instance, status=listed)


def add_history(seen: RunStatus, kept: RunStatus, banned: Container[str] = ()) -> RunStatus:
    """Complete what the DHT shows now with the coordinator's totals, which include launches that have expired.

    Each is a lower bound on the truth, so the larger one is taken. But only the coordinator has watched the counters
    rise, so whom it doubts we doubt too.
    """
    peers = {peer.id: peer for peer in seen.peers}
    barred = [old for old in kept.peers if old.id in banned]  # since the summary was signed
    for old in kept.peers:
        if old.id in banned or set(old.flags) & set(DOUBTS):
            peers |= {} if old.id in banned else {old.id: old}
            continue
        gone = replace(old, state=old.state if old.state in GONE else "lost", samples_per_second=None)
        peer = peers.get(old.id, gone)
        samples, tokens = max(peer.samples_total, old.samples_total), _larger(peer.tokens_total, old.tokens_total)
        peers[old.id] = replace(peer, samples_total=samples, tokens_total=tokens)
    samples = kept.samples_total - sum(old.samples_total for old in barred)
    tokens = kept.tokens_total and kept.tokens_total - sum(old.tokens_total or 0 for old in barred)
    return seen.model_copy(
        update={
            "step": kept.step if seen.step is None else seen.step,
            "loss": kept.loss if seen.loss is None else seen.loss,
            **({} if seen.eval_loss is not None else kept.model_dump(include={"eval_loss", "eval_perplexity"})),
            **kept.model_dump(include={"eta_seconds", "eta_range"}),  # for the range's proportions
            "user_metrics": seen.user_metrics or kept.user_metrics,
            "totals_estimated": seen.totals_estimated or kept.totals_estimated,
            "samples_total": max(samples, sum(peer.samples_total for peer in peers.values())),
            "tokens_total": _larger(tokens, total(peer.tokens_total for peer in peers.values())),
            "peers": by_contribution(peers.values()),
        }
    )


def _larger(one: int | None, other: int | None) -> int | None:
    return max((count for count in (one, other) if count is not None), default=None)
