"""A peer's first look at the swarm, through a passing client, and the node that it then needs."""

from contextlib import closing
from typing import TYPE_CHECKING, NamedTuple

from loguru import logger

from swarmpulse.peers.peer.options import PeerOptions
from swarmpulse.schemas.calls import Offer
from swarmpulse.swarm.addresses import Reach, peer_id_in, reach_of
from swarmpulse.swarm.admission import REFUSALS
from swarmpulse.swarm.discovery import discover
from swarmpulse.swarm.entry import enter, start_node, start_visitor_node
from swarmpulse.swarm.errors import JoinError
from swarmpulse.swarm.folder import StateFolder
from swarmpulse.swarm.identity import Identity
from swarmpulse.swarm.ports import is_own_address, listening_addresses
from swarmpulse.swarm.scouting import check_reachability, identity_is_live

if TYPE_CHECKING:
    from swarmpulse.swarm.hive.node import Node

IDENTITY_IN_USE = (
    "A live peer already uses the identity {}. End it, or give this one its own --state_dir or --identity_path. "
    "A copied folder or image copies the key."
)


class Arrival(NamedTuple):
    node: "Node"
    run: Offer
    seeds: list[str]
    """Those that answered."""


def arrive(options: PeerOptions, folder: StateFolder, identity: Identity, need_owner: bool) -> Arrival:
    """Our own node starts only after the checks: a second daemon with a live peer's identity would disturb that one."""
    listening = [] if options.client_mode else listening_addresses(options.host_maddrs, [])
    if identity.id in map(peer_id_in, options.initial_peers):
        raise JoinError(IDENTITY_IN_USE.format(identity.id))
    if options.invitation is not None and options.invitation.grant.observer:
        raise JoinError(f"Could not join: {REFUSALS['observer']}.")
    same_swarm = set(options.initial_peers) & set(folder.memory.initial_peers)
    folder.remember(initial_peers=options.initial_peers, neighbours=folder.memory.neighbours if same_swarm else [])
    with closing(start_visitor_node(options.invitation, use_ipfs=options.use_ipfs)) as scout:
        seeds = enter(scout, options.initial_peers, options.join_timeout, spares=folder.memory.neighbours)
        run = find_run(scout, seeds, options, folder, need_owner)
        if identity.id == run.owner or identity_is_live(scout, identity, run.run_id):
            raise JoinError(IDENTITY_IN_USE.format(identity.id))
        placing = _place(scout, seeds, options, listening)
    folder.keep_invitation(options.invitation, options.initial_peers)
    return Arrival(start_node(folder, options, options.invitation, **placing), run, seeds)


def find_run(node: "Node", seeds: list[str], options: PeerOptions, folder: StateFolder, need_owner: bool) -> Offer:
    timeout = options.join_timeout if seeds else 0
    return discover(node, seeds, options, remembered=folder.memory.owners, timeout=timeout, need_owner=need_owner)


def _place(scout: "Node", seeds: list[str], options: PeerOptions, listening: list[str]) -> dict[str, list[str]]:
    """Where to listen and what to announce. Whoever has arranged a way in is believed."""
    placing = {"host_maddrs": listening, "announce_maddrs": options.announce_maddrs}
    if options.announce_maddrs or options.nat_port_map or options.use_ipfs:
        return placing
    reachable, seen_at = check_reachability(scout, seeds, listening, [])
    if reachable and seen_at and reach_of(seen_at) == Reach.PUBLIC and not is_own_address(seen_at):
        return placing | {"announce_maddrs": [seen_at]}  # a forwarded port, or a cloud's public address
    if reachable is not False:
        return placing
    if options.use_auto_relay:
        logger.info("Others cannot dial this machine at {}, so they will reach it through a relay.", seen_at)
        return placing | {"relays": seeds}
    logger.warning(
        "Others cannot dial this machine at {}, so it joins in client mode: it trains and is counted as usual. "
        "To help with averaging too, open that port or add --use_auto_relay.",
        seen_at,
    )
    return {"host_maddrs": [], "announce_maddrs": []}
