"""Where each computed sample is: the peers' own accounts, reconciled with what the coordinator has taken.

A report is older than the coordinator's count, so it may list as held what has been taken since. And what it lists as
delivered may have been undone.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from swarmpulse.schemas.status import PeerStatus, RunStatus
from swarmpulse.schemas.work import DROP_CAUSES
from swarmpulse.swarm.metrics.plausibility import IMPLAUSIBLE_FLAGS
from swarmpulse.swarm.metrics.progress import GONE


def with_work(status: RunStatus, taken: Mapping[str, int] | None = None) -> RunStatus:
    """Add pending and dropped samples. `taken`, from the leader, is each peer's samples in open and closed steps."""
    peers = [peer if peer.samples_delivered is None else _settled(peer, taken) for peer in status.peers]
    believed = [
        peer for peer in peers if peer.samples_pending is not None and set(peer.flags).isdisjoint(IMPLAUSIBLE_FLAGS)
    ]
    dropped: Counter[str] = Counter()
    for peer in believed:
        dropped.update(peer.samples_dropped)
    pending = sum(peer.samples_pending or 0 for peer in believed) if believed else None
    return status.model_copy(update={"peers": peers, "samples_pending": pending, "samples_dropped": dict(dropped)})


def _settled(peer: PeerStatus, taken: Mapping[str, int] | None) -> PeerStatus:
    delivered = peer.samples_delivered or 0
    in_steps = delivered if peer.samples_accepted is None else peer.samples_accepted
    received = max(in_steps, delivered if taken is None else taken.get(peer.id, 0))
    dropped: Counter[str] = Counter()
    for cause, samples in (peer.samples_dropped or {}).items():
        dropped[cause if cause in DROP_CAUSES else "refused"] += samples
    held = (peer.samples_pending or 0) - max(0, received - delivered)
    if peer.state in GONE or held < 0:  # what is still unexplained was sent by an earlier launch, as it was killed
        dropped["left"] += held
        held = 0
    dropped["ended"] += min(0, dropped["left"])  # the peer wrote off an update whose verdict never reached it
    dropped["undone"] += max(0, delivered - received)
    return replace(peer, samples_pending=held + received - in_steps, samples_dropped=dict(+dropped))
