"""One sentence on what a run's step waits for, and on what limits the run. docs/arithmetic.md gives the rules."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from swarmpulse.schemas.spec import RunSpec
from swarmpulse.schemas.status import PeerStatus, RunStatus
from swarmpulse.swarm.metrics.history import names_of
from swarmpulse.swarm.metrics.plausibility import IMPLAUSIBLE_FLAGS
from swarmpulse.swarm.metrics.progress import GONE

_DOUBTS = {*IMPLAUSIBLE_FLAGS, "speed_outlier", "failed_checks"}
_BUSY = 0.75
_NOTABLE = 0.2
_MANY = 4  # from this many peers on, one slow link is blamed only if transfers outweigh waits overall


class _Split(NamedTuple):
    """The shares of a peer's time, with rests left out."""

    peer: PeerStatus
    computing: float
    waiting: float
    transferring: float


def with_bottleneck(status: RunStatus, spec: RunSpec | None) -> RunStatus:
    if status.state not in ("running", "paused"):
        return status.model_copy(update={"bottleneck": None, "open_round": None, "alerts": []})
    sparse = spec is not None and spec.task.coordinator_steps
    training = [peer for peer in status.peers if peer.state == "training"]
    if sparse and not status.coordinator_alive:
        clause = "a coordinator"
    elif status.state == "paused":
        clause = "the organiser to resume the run"
    elif status.open_round is not None and status.open_round.lacks_data:
        clause = "the run's data to be restored"
    elif not training:
        clause = _nobody_trains(status)
    else:
        awaited = _in_sparse_rounds(status, training) if sparse else _among_peers(training)
        limit = _limit(training, sparse=sparse)
        clause = f"{awaited}, and {limit}" if limit else awaited
    return status.model_copy(update={"bottleneck": f"Step {(status.step or 0) + 1:,} waits for {clause}."})


def _nobody_trains(status: RunStatus) -> str:
    present = [peer for peer in status.peers if peer.state not in GONE]
    if starting := [peer for peer in present if peer.state == "syncing"]:
        return f"{names_of(starting)} to load the model and start"
    if resting := [peer for peer in present if peer.state == "paused"]:
        reasons = {peer.pause_reason for peer in resting}
        reason = f" ({reasons.pop()})" if len(reasons) == 1 and None not in reasons else ""
        return f"{names_of(resting)} to end a rest{reason}"
    return "a peer that is not banned" if status.banned else "a peer to join"


def _in_sparse_rounds(status: RunStatus, training: list[PeerStatus]) -> str:
    open_round = status.open_round
    if open_round is None:
        return "samples"
    if open_round.missing:
        return f"{open_round.missing:,} more {'sample' if open_round.missing == 1 else 'samples'}"
    if open_round.awaited_count == 0:
        return "the coordinator to close it"
    known = [peer for peer in training if peer.id in open_round.awaited]
    if len(known) < open_round.awaited_count:
        return f"{open_round.awaited_count:,} {'update' if open_round.awaited_count == 1 else 'updates'}"
    return f"the {'update' if len(known) == 1 else 'updates'} of {names_of(known)}"


def _among_peers(training: list[PeerStatus]) -> str:
    if any(peer.activity == "transferring" for peer in training):
        return "the peers to exchange their gradients"
    late = [peer for peer in training if peer.activity in ("computing", "resting") and peer.failed_rounds is not None]
    waiting = sum(peer.activity == "waiting" for peer in training)
    if not waiting:
        return "more samples"
    return f"{names_of(late)} to finish a batch" if late else "the peers to find each other"


def _limit(training: list[PeerStatus], *, sparse: bool) -> str | None:
    believed = (peer for peer in training if not peer.flags or not _DOUBTS.intersection(peer.flags))
    splits = list(filter(None, map(_split, believed)))
    if not splits:
        return None
    if not sparse and (culprit := _awaited_by_the_rest(splits)):
        return culprit
    weights = [each.peer.samples_per_second or 1e-9 for each in splits]
    computing = fmean([each.computing for each in splits], weights)
    waiting = fmean([each.waiting for each in splits], weights)
    transferring = fmean([each.transferring for each in splits], weights)
    if computing >= _BUSY:
        return f"compute limits the run: peers compute {computing:.0%} of the time"
    slow = [each for each in splits if each.transferring >= max(_NOTABLE, each.waiting)]
    if len(slow) == 1 and (len(splits) < _MANY or transferring >= waiting):
        return f"the link of {slow[0].peer.label} limits the run: it transfers {slow[0].transferring:.0%} of the time"
    if transferring >= waiting:
        return f"links limit the run: peers transfer {transferring:.0%} of the time"
    cause = "the coordinator and its link limit" if sparse else "matchmaking limits"
    return f"{cause} the run: peers wait {waiting:.0%} of the time, which larger steps would lessen"


def _awaited_by_the_rest(splits: Sequence[_Split]) -> str | None:
    """A clause that names the peer who holds up all-reduce, if any: the one that waits far less than the others."""
    averaging = [each for each in splits if each.peer.failed_rounds is not None and each.computing < 1]
    if len(averaging) < 2:
        return None
    last, *rest = sorted(averaging, key=lambda each: each.waiting)
    if rest[0].waiting - last.waiting < _NOTABLE or last.waiting > rest[0].waiting / 2:
        return None
    cause = "its link" if last.transferring > last.computing else "its batches"
    wait = fmean(each.waiting for each in rest)
    return f"{last.peer.label} limits the run: the others wait {wait:.0%} of the time for {cause}"


def _split(peer: PeerStatus) -> _Split | None:
    parts = peer.computing_share or 0, peer.waiting_share or 0, peer.transferring_share or 0
    total = sum(parts)
    return _Split(peer, *(each / total for each in parts)) if total else None
