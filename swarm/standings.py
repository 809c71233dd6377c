"""The coordinator's signed answer to "Am I counted?". Its size and its cost do not depend on the swarm's."""

from functools import cached_property

from swarmpulse.schemas.status import RunStatus, Standing
from swarmpulse.swarm.identity import Identity, public_key_of
from swarmpulse.swarm.records import MAX_LIFETIME, Kind, Rejected, encode, key_for, seal, unseal


class Standings:
    """One turn's table, from which each peer's answer is signed when it asks."""

    def __init__(self, signer: Identity, status: RunStatus, *, wants_weights: bool = False) -> None:
        self._signer, self._run, self._wants_weights = signer, status.model_copy(update={"peers": []}), wants_weights
        self._flags = {peer.id: peer.flags for peer in status.peers if peer.flags}
        # Two flat lists cross to the DHT process far faster than a table would.
        self._ids, self._samples = [peer.id for peer in status.peers], [peer.samples_total for peer in status.peers]

    @cached_property
    def _ranks(self) -> dict[str, int]:
        return {peer_id: rank for rank, peer_id in enumerate(self._ids, 1)}

    def seal_for(self, peer_id: str, now: float) -> bytes:
        run, rank = self._run, self._ranks.get(peer_id)
        samples = None if rank is None else self._samples[rank - 1]
        standing = Standing(
            peer_id=peer_id,
            sent_at=now,
            samples_total=samples,
            share=samples / run.samples_total if samples is not None and run.samples_total else None,
            rank=rank,
            contributors=len(self._ids),
            flags=self._flags.get(peer_id, []),
            wants_weights=self._wants_weights,
            **run.model_dump(include={"step", "loss", "progress", "eta_seconds", "active_peers"}),
        )
        return seal(self._signer, Kind.STANDING, run.run_id, encode(standing), now + MAX_LIFETIME[Kind.STANDING]).raw


def open_standing(raw: bytes, run_id: str, signer: str, peer_id: str, now: float) -> Standing | None:
    try:
        standing = unseal(raw, key_for(Kind.STANDING, run_id, public_key_of(signer)), now).parse(Standing)
    except Rejected:
        return None
    return standing if standing.peer_id == peer_id else None
