"""Finding peers by what a visitor types."""

import unicodedata

from swarmpulse.schemas.status import PeerStatus

_SHORTEST_ID_PART = 6  # among thousands of random IDs, any shorter word would match some by chance


def normalised(text: str) -> str:
    """`text` in lower case and without accents, for matching."""
    if text.isascii():
        return text.lower()
    return "".join(char for char in unicodedata.normalize("NFKD", text.casefold()) if not unicodedata.combining(char))


def match_score(peer: PeerStatus, wanted: str) -> int:
    """How well `peer` matches the normalised search text `wanted`: higher is better, 0 is no match."""
    name = normalised(peer.name or "")
    id_part = wanted.lstrip(".\u2026")
    in_id = len(id_part) >= _SHORTEST_ID_PART and id_part in peer.id.lower()
    if in_id and peer.id.lower().endswith(id_part):  # beats a name, which anyone can set to another's ID
        return 6
    if name == wanted:
        return 5
    if wanted in name:
        return 4 if name.startswith(wanted) else 3
    if wanted in normalised(peer.device or ""):
        return 2
    return int(in_id)
