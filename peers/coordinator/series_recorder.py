"""Chooses which custom metrics and which peers' figures a refresh adds to the database."""

import heapq

from swarmpulse.peers.coordinator.store.database import Database
from swarmpulse.peers.coordinator.store.series_store import SeriesStore
from swarmpulse.schemas.history import MetricPoint
from swarmpulse.schemas.status import PeerStatus, RunStatus
from swarmpulse.swarm.metrics.history import Changes, peer_point_of

PEERS_IN_A_TURN = 25
_LONGEST_SILENCE = 900.0  # an earlier start of the coordinator has recorded those who left before


class SeriesRecorder:
    """Records custom metrics and per-peer points. Peers take turns, so that a refresh costs the same at any size."""

    def __init__(self, database: Database) -> None:
        self._store = SeriesStore(database)
        self._metrics = {name: point.value for name, point in self._store.latest_metrics().items()}
        self._recorded_report: dict[str, float] = {}

    def record(self, status: RunStatus) -> None:
        self._record_metrics(status)
        self._record_peers(status)

    def record_changes(self, changes: Changes, now: float) -> None:
        """Add each change to its peer's own timeline. The run's timeline names only a few peers for each event."""
        self._store.add_peer_events(
            [(peer.id, now, kind, deed) for (kind, deed), peers in changes.items() for peer in peers]
        )

    def _record_metrics(self, status: RunStatus) -> None:
        values: dict[str, float | None] = dict.fromkeys(self._metrics)
        values |= status.user_metrics
        changed = {name: value for name, value in values.items() if value != self._metrics.get(name)}
        self._store.add_metrics([MetricPoint(status.updated_at, status.step, *each) for each in changed.items()])
        if changed.keys() - self._metrics.keys():
            self._store.forget_surplus_metrics()
        self._metrics = dict(status.user_metrics)

    def _record_peers(self, status: RunStatus) -> None:
        recorded = self._recorded_report
        lately = status.updated_at - _LONGEST_SILENCE
        due = [peer for peer in status.peers if _time_of_news(peer) > recorded.get(peer.id, lately)]
        chosen = heapq.nsmallest(PEERS_IN_A_TURN, due, key=lambda peer: recorded.get(peer.id, 0))
        self._store.add_peer_points({peer.id: peer_point_of(peer, _time_of_news(peer)) for peer in chosen})
        recorded |= {peer.id: _time_of_news(peer) for peer in chosen}


def _time_of_news(peer: PeerStatus) -> float:
    """The time of a peer's newest point: that of its last report, or just after it if the peer is lost."""
    return (peer.last_report_at or 0) + 0.001 * (peer.state == "lost")
