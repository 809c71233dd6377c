"""From what an organiser types to the peer, invitation or coordinator that is meant."""

from pydantic import TypeAdapter, ValidationError

from swarmpulse.schemas.admission import Grant
from swarmpulse.schemas.base import PeerId
from swarmpulse.schemas.text import printable, visible
from swarmpulse.swarm.metrics.ledger import Ledger
from swarmpulse.swarm.protocol.addresses import peer_id_in
from swarmpulse.swarm.protocol.identity import public_key_of
from swarmpulse.swarm.runtime.errors import ConfigError
from swarmpulse.swarm.runtime.options import suggest

_PEER_ID: TypeAdapter[PeerId] = TypeAdapter(PeerId)
_SHORTEST_ENDING = 8  # what `status` shows of an unnamed peer
_MAX_SHOWN = 10


def find_peer(ledger: Ledger, wanted: str, among: list[str] | None) -> tuple[str, str]:
    """The `wanted` peer's ID and display name. IDs match first, since anyone can take another's ID as a name."""
    accounts = {account.id: account for account in ledger}
    names = {peer: accounts[peer].latest.report.name if peer in accounts else None for peer in among or accounts}
    if among == []:
        raise ConfigError("Nobody is banned.")
    if among is None and _is_id(wanted):
        names.setdefault(wanted, None)  # it need not have joined yet
    ending = wanted.lstrip(".")
    found = [peer for peer in names if len(ending) >= _SHORTEST_ENDING and peer.endswith(ending)]
    found = found or [peer for peer, name in names.items() if name == wanted]
    if len(found) == 1:
        return found[0], f"{names[found[0]]} ({found[0]})" if names[found[0]] else found[0]
    if found:
        choices = (f"{peer} ({accounts[peer].samples:,} samples)" for peer in found[:_MAX_SHOWN] if peer in accounts)
        raise ConfigError(printable(f"{len(found)} peers are called {wanted}. Give an ID: {', '.join(choices)}."))
    known = sorted({name or peer for peer, name in names.items()})
    hint = suggest(wanted, known)[:300] if known else "Nobody has reported yet, so give a whole ID."
    raise ConfigError(printable(f"No {'banned ' if among else ''}peer has the ID or name {wanted:.80}. {hint}"))


def find_invitations(grants: list[Grant], wanted: str) -> list[Grant]:
    if found := [each for each in grants if each.id == wanted] or [each for each in grants if each.name == wanted]:
        return found
    hint = suggest(wanted, sorted({each.name for each in grants}))[:300] if grants else "None has been made."
    raise ConfigError(printable(f"No invitation has the name or ID {wanted:.40}. {hint}"))


def find_signer(wanted: str, owner: str) -> str:
    """The ID of a standby or operator, from that ID or from an address that ends in it."""
    signer = peer_id_in(visible(wanted).strip())
    try:
        public_key_of(signer)
    except ValueError as error:
        raise ConfigError(printable(f"{error}.")) from None
    if signer == owner:
        raise ConfigError("That is the owner's own ID. Give the one that the other machine shows.")
    return signer


def _is_id(text: str) -> bool:
    try:
        return _PEER_ID.validate_python(text).startswith(("12D3KooW", "Qm"))
    except ValidationError:
        return False
