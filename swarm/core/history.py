"""A run's past, kept small."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter

from swarmpulse.schemas.history import Event, EventKind, Point
from swarmpulse.schemas.status import PeerStatus, RunStatus
from swarmpulse.swarm.core.account import STOCK_FLAGS
from swarmpulse.swarm.core.progress import GONE

CHARTED = ("loss", "eval_loss", "samples_per_second", "active_peers")
_COLUMNS = [Point._fields.index(name) for name in CHARTED]
_NAMED = 3
_QUIET_ENDINGS = (None, "target", "organiser", "finished", "timeout")


def point_of(status: RunStatus) -> Point:
    return Point(status.updated_at, *(getattr(status, name) for name in Point._fields[1:]))


def thin(points: Sequence[Point], spans: int) -> list[Point]:
    """Of each of so many equal spans of time, the last point and those where a charted figure is lowest and highest.

    Nothing is averaged, so every point is one that was measured, and every spike stays.
    """
    if len(points) <= spans:
        return list(points)
    start = points[0].time
    width = (points[-1].time - start) / spans or 1.0
    kept = {points[0]}
    for _, group in groupby(points, lambda point: min(spans - 1, (point.time - start) // width)):
        span = list(group)
        kept.add(span[-1])
        for column in _COLUMNS:
            if known := [point for point in span if point[column] is not None]:
                low, high = min(known, key=itemgetter(column)), max(known, key=itemgetter(column))
                kept.update((low, high) if low[column] != high[column] else known[-1:])
    return sorted(kept, key=itemgetter(0))


def events_between(before: RunStatus, after: RunStatus) -> list[Event]:
    """Peers to whom the same thing happened share one event."""
    earlier = {peer.id: peer for peer in before.peers}
    changes: dict[tuple[EventKind, str], list[PeerStatus]] = defaultdict(list)
    for peer in after.peers:
        if (old := earlier.get(peer.id)) is not None and old.state == peer.state and not peer.flags:
            continue
        if old is None or (old.state in GONE and peer.state not in GONE):
            changes["joined", "came back" if old else "joined"].append(peer)
        if peer.state == "lost" and (old is None or old.state != "lost"):
            changes["lost", "stopped reporting"].append(peer)
        if peer.state == "left" and (old is None or old.state != "left"):
            changes["left", "left" if peer.ending in _QUIET_ENDINGS else f"left ({peer.ending})"].append(peer)
        for flag in peer.flags:
            if flag not in STOCK_FLAGS and (old is None or flag not in old.flags):
                changes["flagged", f"got the flag {flag}"].append(peer)
    return [
        Event(time=after.updated_at, kind=kind, text=f"{_names(peers)} {deed}")
        for (kind, deed), peers in changes.items()
    ]


def _names(peers: list[PeerStatus]) -> str:
    names = ", ".join(peer.label for peer in peers[:_NAMED])
    return f"{names} and {len(peers) - _NAMED:,} more" if len(peers) > _NAMED else names
