"""A status for an observer, who reads the reports but has no ledger of earlier ones."""

from swarmpulse.schemas.status import RunStatus, Summary
from swarmpulse.swarm.core.ledger import total
from swarmpulse.swarm.core.progress import GONE, by_contribution

MAX_LISTED_PEERS = 64


def summarise(status: RunStatus, instance: str) -> Summary:
    listed = status.model_copy(update={"peers": status.peers[:MAX_LISTED_PEERS]})
    return Summary(instance=instance, status=listed)


def add_history(seen: RunStatus, summary: Summary) -> RunStatus:
    """Complete what the DHT shows now with the coordinator's totals, which include launches that have expired.

    Each is a lower bound on the truth, so the larger one is taken.
    """
    kept = summary.status
    peers = {peer.id: peer for peer in seen.peers}
    for old in kept.peers:
        gone = {"state": old.state if old.state in GONE else "lost", "samples_per_second": None}
        peer = peers.get(old.id) or old.model_copy(update=gone)
        peers[old.id] = peer.model_copy(
            update={
                "samples_total": max(peer.samples_total, old.samples_total),
                "tokens_total": _larger(peer.tokens_total, old.tokens_total),
            }
        )
    return seen.model_copy(
        update={
            "step": kept.step if seen.step is None else seen.step,
            "loss": kept.loss if seen.loss is None else seen.loss,
            **({} if seen.eval_loss is not None else kept.model_dump(include={"eval_loss", "eval_perplexity"})),
            "user_metrics": seen.user_metrics or kept.user_metrics,
            "totals_estimated": seen.totals_estimated or kept.totals_estimated,
            "samples_total": max(kept.samples_total, sum(peer.samples_total for peer in peers.values())),
            "tokens_total": _larger(kept.tokens_total, total(peer.tokens_total for peer in peers.values())),
            "peers": by_contribution(peers.values()),
        }
    )


def _larger(one: int | None, other: int | None) -> int | None:
    return max((count for count in (one, other) if count is not None), default=None)
