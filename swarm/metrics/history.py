"""A run's history: the points of its charts, thinned to stay small, and the events of its timeline."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter
from typing import TypeVar

from swarmpulse.schemas.history import Event, EventKind, MetricPoint, PeerPoint, Point, RollbackPoint
from swarmpulse.schemas.status import PeerStatus, RunStatus
from swarmpulse.swarm.metrics.account import STOCK_FLAGS
from swarmpulse.swarm.metrics.progress import GONE, votes

Changes = dict[tuple[EventKind, str], list[PeerStatus]]
"""The peers to whom something has happened, by the event's kind and text."""
Row = TypeVar("Row", Point, MetricPoint, PeerPoint)

CHARTED = ("loss", "eval_loss", "samples_per_second", "active_peers")
_NAMED = 3
_QUIET_ENDINGS = (None, "target", "organiser", "finished", "timeout")


def point_of(status: RunStatus) -> Point:
    return Point(status.updated_at, *(getattr(status, name) for name in Point._fields[1:]))


def peer_point_of(peer: PeerStatus, now: float) -> PeerPoint:
    if peer.state in GONE:  # the Nones leave a gap in its curves
        return PeerPoint(now, peer.step, None, None, peer.credit, None, None)
    figures = peer.samples_per_second, peer.credit, peer.computing_share, peer.gpu_temperature
    return PeerPoint(now, peer.step, peer.loss if votes(peer) else None, *figures)


def thin(points: Sequence[Row], spans: int, charted: Sequence[str] = CHARTED) -> list[Row]:
    """Cut the time into `spans` equal parts, and keep each one's last point and its extremes of each charted figure.

    Nothing is averaged, so every point is one that was measured, and every spike stays.
    """
    if len(points) <= spans:
        return list(points)
    start = points[0].time
    width = (points[-1].time - start) / spans or 1.0
    figures = [attrgetter(name) for name in charted]
    kept = {points[0]}
    for _, group in groupby(points, lambda point: min(spans - 1, (point.time - start) // width)):
        span = list(group)
        kept.add(span[-1])
        for figure in figures:
            if known := [point for point in span if figure(point) is not None]:
                low = min(known, key=figure)
                high = max(known, key=figure)
                kept.update((low, high) if figure(low) != figure(high) else known[-1:])
    return sorted(kept, key=attrgetter("time"))


def without_undone(points: Sequence[Point], rollbacks: Sequence[RollbackPoint]) -> list[Point]:
    """The points without those of steps that a rollback has undone."""
    return [
        each for each in points if all(each.time >= back.time or (each.step or 0) <= back.step for back in rollbacks)
    ]


def events_of(changes: Changes, now: float) -> list[Event]:
    """Peers to whom the same thing happened share one event."""
    return [Event(time=now, kind=kind, text=f"{names_of(peers)} {deed}") for (kind, deed), peers in changes.items()]


def changes_between(before: RunStatus, after: RunStatus) -> Changes:
    earlier = {peer.id: peer for peer in before.peers}
    changes: Changes = defaultdict(list)
    for peer in after.peers:
        if (old := earlier.get(peer.id)) is not None and old.state == peer.state and not (peer.flags or peer.failure):
            continue
        if old is None or (old.state in GONE and peer.state not in GONE):
            changes["joined", "came back" if old else "joined"].append(peer)
        if peer.state == "lost" and (old is None or old.state != "lost"):
            changes["lost", "stopped reporting"].append(peer)
        if peer.state == "left" and (old is None or old.state != "left" or old.failure != peer.failure):
            changes[_leaving(peer)].append(peer)
        for flag in peer.flags:
            if flag not in STOCK_FLAGS and (old is None or flag not in old.flags):
                changes["flagged", f"got the flag {flag}"].append(peer)
    return changes


def _leaving(peer: PeerStatus) -> tuple[EventKind, str]:
    if peer.failure is not None:
        return "failed", f"left ({peer.ending}): {peer.failure}"
    return "left", "left" if peer.ending in _QUIET_ENDINGS else f"left ({peer.ending})"


def names_of(peers: Sequence[PeerStatus]) -> str:
    names = ", ".join(peer.label for peer in peers[:_NAMED])
    return f"{names} and {len(peers) - _NAMED:,} more" if len(peers) > _NAMED else names
