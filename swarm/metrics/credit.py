"""Credit in a sparse run, which counts the work that went into its steps instead of what peers report."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import accumulate

from swarmpulse.schemas.checks import FAILED_CHECKS
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.schemas.status import PeerStatus, RunStatus
from swarmpulse.swarm.metrics.progress import by_contribution

_REPLACED_FLAGS = ("straggler", FAILED_CHECKS)
_LONGER_SAMPLES = 2  # a peer's tokens per sample are capped at this multiple of the median


def with_credit(status: RunStatus, spec: RunSpec, accepted: Mapping[str, int], left_out: Collection[str]) -> RunStatus:
    peers = [replace(peer, samples_accepted=accepted.get(peer.id, 0)) for peer in status.peers]
    samples = sum(accepted.values()) - sum(accepted.get(peer, 0) for peer in spec.banned)
    figures = {
        "samples_accepted": samples,
        "tokens_accepted": _tokens(peers, samples, None if spec.own_model else spec.task.sequence_length),
        "peers": by_contribution(peers),
    }
    return with_failed_checks(status.model_copy(update=figures), left_out)


def with_failed_checks(status: RunStatus, left_out: Collection[str]) -> RunStatus:
    """Flag the peers that the checks exclude. They rest between batches, so they lose any `straggler` flag."""
    if not left_out:
        return status
    peers = [
        replace(peer, flags=[*(each for each in peer.flags if each not in _REPLACED_FLAGS), FAILED_CHECKS])
        if peer.id in left_out
        else peer
        for peer in status.peers
    ]
    counts = {flag: sum(flag in peer.flags for peer in peers) for flag in _REPLACED_FLAGS}
    flagged = {flag: count for flag, count in (status.flagged | counts).items() if count}
    return status.model_copy(update={"peers": peers, "flagged": flagged})


def _tokens(peers: list[PeerStatus], samples: int, longest: int | None) -> int | None:
    """Estimate the tokens in the accepted `samples`. A peer that reports no tokens gets the median sample length."""
    lengths = sorted(
        (peer.tokens_total / peer.samples_total, peer.credit)
        for peer in peers
        if peer.tokens_total and peer.samples_total and peer.credit
    )
    if not lengths:
        return None
    known = sum(count for _, count in lengths)
    sums = accumulate(count for _, count in lengths)
    median = next(length for (length, _), so_far in zip(lengths, sums, strict=True) if 2 * so_far >= known)
    most = min(_LONGER_SAMPLES * median, longest or float("inf"))
    return round(sum(min(length, most) * count for length, count in [*lengths, (median, samples - known)]))
