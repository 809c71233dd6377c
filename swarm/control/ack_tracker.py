"""Who has answered a decision, and how long to wait for the rest."""

from swarmpulse.schemas.decision import Action, Decision
from swarmpulse.schemas.status import PeerStatus, RunStatus
from swarmpulse.swarm.control.orders import TIME_TO_REACH_STEP, Orders
from swarmpulse.swarm.metrics.account import is_stock
from swarmpulse.swarm.metrics.progress import GONE

_TIME_TO_SAVE = 300.0
_ABNORMAL_ENDINGS = ("failed", "interrupted", "terminated", "disconnected", "shut_out")
_ACK_WORDING: dict[Action, str] = {
    "stop": "acknowledged the stop",
    "stop_at": "acknowledged the planned stop",
    "pause": "acknowledged the pause",
    "resume": "acknowledged the resume",
    "checkpoint": "saved a checkpoint",
    "extend": "acknowledged the extension",
}


def _can_answer(peer: PeerStatus) -> bool:
    return peer.state not in GONE and not is_stock(peer.id)


class AckTracker:
    """Tracks which peers have acknowledged a decision: those present when it was taken, and any that join later."""

    def __init__(self, decision: Decision, ack_timeout: float, before: RunStatus, now: float) -> None:
        self.decision = decision
        self._ack_timeout = ack_timeout
        self._began = now
        self.closed = False
        self._peers = {peer.id: peer for peer in before.peers if _can_answer(peer)}
        self._successors: set[str] = set()

    def update(self, status: RunStatus, orders: Orders) -> None:
        """Take in a status. Following a later decision counts as an answer. Banned peers never answer, so drop them."""
        if orders.latest is not None and self._is_successor(orders.latest):
            self._successors.add(orders.latest.mark)
        self._peers |= {peer.id: peer for peer in status.peers if peer.id in self._peers or _can_answer(peer)}
        for peer_id in orders.spec.banned if orders.spec else ():
            self._peers.pop(peer_id, None)

    @property
    def answered(self) -> list[PeerStatus]:
        return [peer for peer in self._peers.values() if self._has_answered(peer)]

    @property
    def silent(self) -> list[PeerStatus]:
        return [peer for peer in self._peers.values() if not self._has_answered(peer) and peer.state != "left"]

    def closes(self, now: float) -> bool:
        """True once, when all have answered or time is up. Lost peers are awaited too: they may be reconnecting."""
        if self.closed:
            return False
        self.closed = now - self._began >= self._ack_timeout or not self.silent
        return self.closed

    def peers_are_done(self, now: float, *, patient: bool = False) -> bool:
        """Whether those who answered have left, or time is up. They need us for the DHT and their last reports."""
        patience = self._ack_timeout
        if self.decision.at_step is not None or patient:
            patience += TIME_TO_REACH_STEP + _TIME_TO_SAVE
        finishing = [peer for peer in self.answered if peer.state not in GONE]
        return self.closed and (not finishing or now - self._began >= patience)

    def _is_successor(self, other: Decision) -> bool:
        if other == self.decision:
            return False
        return other.action == "stop" or (self.decision.action != "stop" and other.number > self.decision.number)

    def _has_answered(self, peer: PeerStatus) -> bool:
        decision = self.decision
        if decision.action == "stop" and peer.state == "left" and peer.ending not in _ABNORMAL_ENDINGS:
            return True
        if peer.follows == decision.mark:
            has_it = decision.action != "pause" or peer.state != "training"
        else:
            has_it = peer.follows in self._successors
        if decision.action == "checkpoint":
            return peer.saved >= decision.number and has_it
        return has_it

    def __str__(self) -> str:
        silent = self.silent
        answered = len(self.answered)
        text = f"{answered} of {answered + len(silent)} peers {_ACK_WORDING[self.decision.action]}"
        if silent:
            text += "; no answer from " + ", ".join(f"{peer.name or 'unnamed'} ({peer.id})" for peer in silent[:20])
            text += f" and {len(silent) - 20} more" if len(silent) > 20 else ""
        return text
