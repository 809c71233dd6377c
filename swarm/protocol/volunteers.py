"""Proving that several peers are one person's."""

from functools import lru_cache

from nacl.exceptions import BadSignatureError
from nacl.signing import VerifyKey

from swarmpulse.schemas.admission import VolunteerProof
from swarmpulse.swarm.protocol.identity import Identity, public_key_of

_PREFIX = b"volunteer/2/"  # no other signed message has this prefix


def vouch_for(volunteer: Identity, peer_id: str) -> VolunteerProof:
    """Sign `peer_id` as the volunteer's. That peer alone can use the proof, in reports it signs, so both consent."""
    return VolunteerProof(id=volunteer.id, signature=volunteer.sign(_PREFIX + peer_id.encode())[:64])


@lru_cache(maxsize=2**14)
def is_genuine(proof: VolunteerProof, peer_id: str) -> bool:
    try:
        VerifyKey(public_key_of(proof.id)).verify(_PREFIX + peer_id.encode(), proof.signature)
    except (ValueError, BadSignatureError):
        return False
    return True
