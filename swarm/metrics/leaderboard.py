"""The leaderboard, on which one person's machines share a row."""

from collections.abc import Sequence
from typing import NamedTuple

from swarmpulse.schemas.status import PeerStatus
from swarmpulse.swarm.metrics.progress import GONE


class Row(NamedTuple):
    """One contributor on the leaderboard. `machines` has the largest first, whose name the row takes."""

    rank: int
    credit: int
    machines: list[PeerStatus]

    @property
    def lead(self) -> PeerStatus:
        """The machine whose state and figures the row shows."""
        training = (each for each in self.machines if each.state == "training")
        present = (each for each in self.machines if each.state not in GONE)
        return next(training, None) or next(present, self.machines[0])

    @property
    def samples_per_second(self) -> float | None:
        return sum(each.samples_per_second or 0 for each in self.machines) or None

    @property
    def flags(self) -> list[str]:
        return list(dict.fromkeys(flag for each in self.machines for flag in each.flags))


def leaderboard(peers: Sequence[PeerStatus], *, shared: bool = True) -> list[Row]:
    """Rank `peers`, which must come sorted by credit. With `shared`, one volunteer's machines share a row."""
    if not shared or not any(peer.volunteer for peer in peers):
        return [Row(rank, peer.credit, [peer]) for rank, peer in enumerate(peers, 1)]
    groups: dict[tuple[bool, str], list[PeerStatus]] = {}
    for peer in peers:
        groups.setdefault((peer.volunteer is None, peer.volunteer or peer.id), []).append(peer)
    credited = [(sum(each.credit for each in machines), machines) for machines in groups.values()]
    credited.sort(key=lambda each: each[0], reverse=True)
    return [Row(rank, credit, machines) for rank, (credit, machines) in enumerate(credited, 1)]
