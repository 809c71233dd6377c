"""From which peers a coordinator may take the run's weights."""

from collections import Counter
from typing import NamedTuple

from swarmpulse.schemas.report import Averaging, CopyOffer, Rewind
from swarmpulse.schemas.status import PeerStatus, RunStatus
from swarmpulse.swarm.allreduce.reconciliation import FAR_AHEAD
from swarmpulse.swarm.metrics.account import is_stock
from swarmpulse.swarm.metrics.ledger import Ledger
from swarmpulse.swarm.metrics.progress import GONE


class Source(NamedTuple):
    """A peer from which a coordinator can take the weights."""

    peer_id: str
    contact: str
    parameters: int
    final: str | None
    """The fingerprint that the download must have, once the run has ended."""
    offer: CopyOffer | None = None
    """The copy that the peer hands over as it leaves, if any. It is fetched instead of the peer's live state."""


STOCK_TRAINERS = Source("the stock trainers", "", 0, None)
"""Stands for whichever stock hivemind trainer is furthest, since their records name no node."""


def stock_sources(status: RunStatus) -> list[Source]:
    return [STOCK_TRAINERS] * any(is_stock(peer.id) and peer.state not in GONE for peer in status.peers)


def sources(ledger: Ledger, status: RunStatus, *, final: bool) -> list[Source]:
    """The unflagged peers that hold the same model as most averaging peers do, largest contributor first.

    With `final`, there are none until over half report final weights. Peers that left at the last step count too.
    """
    states = ("training", "stopping", *["left"] * final)
    peers = [
        peer for peer in status.peers if peer.state in states and (peer.state != "left" or peer.step == status.step)
    ]
    reports = [(peer, ledger.latest_report(peer.id)) for peer in peers]
    averaging = [(peer, report.averaging) for peer, report in reports if report and report.averaging]
    averaging = [(peer, each) for peer, each in averaging if peer.state != "left" or each.final is not None]
    if not averaging or (final and sum(each.final is not None for _, each in averaging) <= len(averaging) / 2):
        return []
    held = Counter((each.parameters, each.final) for _, each in averaging if final == (each.final is not None))
    most = max(held.values(), default=0)
    return [
        Source(peer.id, each.contact, each.parameters, each.final)
        for peer, each in averaging
        if each.contact and held[each.parameters, each.final] == most > 0 and peer.state != "left" and not peer.flags
    ]


def averaging_peers(ledger: Ledger, status: RunStatus) -> list[tuple[PeerStatus, Averaging]]:
    """The peers that are present and share weights, largest contributor first."""
    found = {each.id: averaging for each in ledger if each.unusual and (averaging := each.latest.report.averaging)}
    return (
        [(peer, found[peer.id]) for peer in status.peers if peer.id in found and peer.state not in GONE]
        if found
        else []
    )


def offers(peers: list[tuple[PeerStatus, Averaging]], run_step: int) -> list[Source]:
    """Unflagged peers' offers, furthest first. One far beyond the run's step is ignored, or it would stay `latest`."""
    found = [
        Source(peer.id, each.offer.node, each.parameters, each.final, each.offer)
        for peer, each in peers
        if each.offer and each.offer.step <= run_step + FAR_AHEAD and not peer.flags
    ]
    return sorted(found, key=lambda source: -source.offer.step if source.offer else 0)


def rewinds(ledger: Ledger, since: float) -> list[tuple[PeerStatus, Rewind]]:
    """The peers that have reported since `since` that they found no weights of the run's step. Most have left."""
    lately = ((each.row, each.latest.report.averaging) for each in ledger if each.unusual and each.heard_at >= since)
    return [(peer, averaging.rewind) for peer, averaging in lately if averaging and averaging.rewind]
