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
    """Those who hold what most averaging peers hold, largest contributor first. None while most have yet to settle."""
    present = [peer for peer in status.peers if peer.state in ("training", "stopping")]
    reports = [(peer, ledger.latest_report(peer.id)) for peer in present]
    averaging = [(peer, report.averaging) for peer, report in reports if report and report.averaging]
    if not averaging or (final and sum(each.final is not None for _, each in averaging) <= len(averaging) / 2):
        return []
    held = Counter((each.parameters, each.final) for _, each in averaging if final == (each.final is not None))
    usual = max(held, key=held.__getitem__, default=None)
    return [
        Source(peer.id, each.contact, each.parameters, each.final)
        for peer, each in averaging
        if each.contact and (each.parameters, each.final) == usual and (final or not peer.flags)
    ]
