"""The coordinator's signed answer to "Am I counted?". Its size and its cost do not depend on the swarm's."""

from functools import cached_property
from typing import NamedTuple

from swarmpulse.schemas.report import CopyOffer
from swarmpulse.schemas.status import RunStatus, Standing
from swarmpulse.swarm.metrics.leaderboard import leaderboard
from swarmpulse.swarm.protocol.identity import Identity, public_key_of
from swarmpulse.swarm.protocol.records import MAX_LIFETIME, Kind, Rejected, encode, key_for, sign, verify


class ModelFacts(NamedTuple):
    """What peers of an all-reduce run need to know about who has its weights."""

    wants_weights: bool = False
    holders: frozenset[str] = frozenset()
    trainers: frozenset[str] = frozenset()
    stopping: frozenset[str] = frozenset()
    settled: frozenset[str] = frozenset()
    kept_copy: CopyOffer | None = None


class Standings:
    """The leaderboard as of one refresh, from which a peer's `Standing` is built and signed when it asks."""

    def __init__(self, signer: Identity, status: RunStatus, model: ModelFacts) -> None:
        self._signer = signer
        self._run = status.model_copy(update={"peers": []})
        self._model = model
        self._flags = {peer.id: peer.flags for peer in status.peers if peer.flags}
        # Flat lists cross to the DHT process far faster than a table would.
        self._ids = [peer.id for peer in status.peers]
        self._samples = [peer.samples_total for peer in status.peers]
        self._credits = [peer.credit for peer in status.peers]
        rows = leaderboard(status.peers) if any(peer.volunteer for peer in status.peers) else []
        self._contributors = len(rows or self._ids)
        self._rows = {peer.id: (row.rank, row.credit, len(row.machines)) for row in rows for peer in row.machines}

    @cached_property
    def _ranks(self) -> dict[str, int]:
        return {peer_id: rank for rank, peer_id in enumerate(self._ids, 1)}

    def sign_for(self, peer_id: str, now: float) -> bytes:
        run = self._run
        rank = self._ranks.get(peer_id)
        credit = None if rank is None else self._credits[rank - 1]
        row_rank, row_credit, machines = self._rows.get(peer_id, (rank, credit, 1))
        standing = Standing(
            peer_id=peer_id,
            sent_at=now,
            samples_total=None if rank is None else self._samples[rank - 1],
            samples_accepted=None if run.samples_accepted is None else credit,
            share=row_credit / run.credit if row_credit is not None and run.credit else None,
            rank=row_rank,
            contributors=self._contributors,
            machines=machines,
            flags=self._flags.get(peer_id, []),
            wants_weights=self._model.wants_weights,
            holders=len(self._model.holders) - (peer_id in self._model.holders),
            other_trainers=len(self._model.trainers) - (peer_id in self._model.trainers),
            offer_settled=peer_id in self._model.settled,
            seen_stopping=peer_id in self._model.stopping,
            kept_copy=self._model.kept_copy,
            **run.model_dump(include={"step", "model_step", "loss", "progress", "eta_seconds", "active_peers"}),
        )
        return sign(self._signer, Kind.STANDING, run.run_id, encode(standing), now + MAX_LIFETIME[Kind.STANDING]).raw


def open_standing(raw: bytes, run_id: str, signer: str, peer_id: str, now: float) -> Standing | None:
    try:
        standing = verify(raw, key_for(Kind.STANDING, run_id, public_key_of(signer)), now).parse(Standing)
    except Rejected:
        return None
    return standing if standing.peer_id == peer_id else None
