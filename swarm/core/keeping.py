"""From which peers a coordinator may take the run's weights."""

from collections import Counter
from typing import NamedTuple

from swarmpulse.schemas.status import RunStatus
from swarmpulse.swarm.core.ledger import Ledger


class Source(NamedTuple):
    peer_id: str
    contact: str
    parameters: int
    final: str | None
    """The fingerprint that the download must have, once the run has ended."""


def sources(ledger: Ledger, status: RunStatus, *, final: bool) -> list[Source]:
    """Those without flags who hold what the most averaging peers hold, largest contributor first.

    There are none while half have yet to settle. Those who have left at the last step still count towards that.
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
