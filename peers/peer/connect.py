"""How a peer joins a run: checks through a short-lived client, then its own node and the run's orders."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING

from loguru import logger

from swarmpulse.peers.peer.options import PeerOptions
from swarmpulse.schemas.calls import Offer
from swarmpulse.swarm.network.connect import (
    announce,
    attach_node,
    enter,
    print_join_line,
    start_node,
    start_visitor_node,
)
from swarmpulse.swarm.network.discovery import discover, flags_for
from swarmpulse.swarm.network.membership import Membership
from swarmpulse.swarm.network.ports import is_own_address, listening_addresses
from swarmpulse.swarm.network.preflight import check_reachability, identity_is_live
from swarmpulse.swarm.network.subscriber import Subscriber
from swarmpulse.swarm.network.supervisor import Supervisor
from swarmpulse.swarm.protocol.addresses import Reach, peer_id_in, reach_of
from swarmpulse.swarm.protocol.admission import REFUSALS
from swarmpulse.swarm.protocol.credentials import Credentials
from swarmpulse.swarm.protocol.identity import Identity
from swarmpulse.swarm.protocol.run_key import key_for_run, key_problem
from swarmpulse.swarm.runtime.clock import SwarmClock
from swarmpulse.swarm.runtime.closing import quietly_closing
from swarmpulse.swarm.runtime.errors import JoinError
from swarmpulse.swarm.runtime.state_folder import StateFolder
from swarmpulse.swarm.runtime.traffic import Traffic

if TYPE_CHECKING:
    from swarmpulse.swarm.dht.node import Node

IDENTITY_IN_USE = (
    "A live peer already uses the identity {}. End it, or give this one its own --state_dir or --identity_path. "
    "A copied folder or image copies the key."
)


def join_run(options: PeerOptions, stack: ExitStack, on_change: Callable[[], None], need_spec: bool) -> Membership:
    """Join a run, putting all that is opened on `stack`. With `need_spec`, a run without a coordinator is refused."""
    folder = stack.enter_context(closing(StateFolder.claim(options.state_dir, "peer")))
    identity = Credentials(folder).identity(options.identity_path)
    invitation = None
    if options.dht is None:
        invitation = Credentials(folder).invitation(options.invitation, options.initial_peers)
        node, run, seeds = _start_node(
            options.model_copy(update={"invitation": invitation}), folder, identity, need_spec
        )
        stack.enter_context(quietly_closing(node, "the DHT node"))
        enter(node, seeds, options.join_timeout)
        node.add_seeds(options.initial_peers)  # those that are down may come back
    else:
        node = stack.enter_context(quietly_closing(attach_node(options.dht, _traffic(options)), "the DHT node"))
        given = options.initial_peers or [str(address) for address in node.dht.initial_peers or ()]
        seeds = enter(node, given, options.join_timeout) if given else []
        run = _find_run(node, seeds, options, folder, need_spec)
    stack.callback(Supervisor(node, folder, on_change).close)

    subscriber = stack.enter_context(closing(Subscriber(node, run, on_change, volunteer=True)))
    subscriber.start()
    if need_spec:
        subscriber.wait_for(lambda orders: orders.spec or subscriber.upgrade_advice, options.join_timeout)
    if subscriber.upgrade_advice is not None:
        raise JoinError(f"Could not join: {subscriber.upgrade_advice}.")
    if need_spec and subscriber.orders.spec is None:
        raise JoinError(
            f"Coordinator {run.owner} has published no run {run.run_id}. "
            "Check --run_id and --coordinator, and that the coordinator is up."
        )
    spec = subscriber.orders.spec
    node.use_key(key_for_run(spec, options.run_keys))
    admission = invitation.pass_for(identity.id) if invitation else None
    member = Membership(folder, identity, admission, SwarmClock(), node, run, seeds, subscriber)
    needs_key = (need_spec or node.key is not None) and member.ended_reason() is None
    if spec is not None and needs_key and (problem := key_problem(spec, node.key)):
        raise JoinError(problem)
    _note_coordinator(member)
    return member


def announce_peer(member: Membership, *, use_ipfs: bool) -> str:
    """Print the join line. Nobody can dial a client, so its line leads to its own initial peers."""
    if member.node.client_mode:
        return print_join_line(member.node, member.seeds, *flags_for(member.run), *["--use_ipfs"] * use_ipfs)
    return announce(member.node, use_ipfs=use_ipfs)


def _note_coordinator(member: Membership) -> None:
    run_id = member.run.run_id
    owner = member.run.owner
    if owner is None:
        logger.warning(
            "Joined run {} as {}, but found no coordinator. We will report and obey nobody: "
            "name one with --coordinator ID to be stopped by it.",
            run_id,
            member.identity.id,
        )
        return
    logger.bind(lasting=True).info("Joined run {} as {}. Its coordinator is {}.", run_id, member.identity.id, owner)
    if member.orders.spec is None:
        logger.warning("That coordinator has not published this run yet. We will obey it once it does.")
    else:
        member.folder.remember(owners={**member.folder.memory.owners, run_id: owner})


def _start_node(
    options: PeerOptions, folder: StateFolder, identity: Identity, need_owner: bool
) -> tuple["Node", Offer, list[str]]:
    """Check that our identity is free, then start our node: a second daemon with a live peer's key disturbs it."""
    listening = [] if options.client_mode else listening_addresses(options.host_maddrs, [])
    if identity.id in map(peer_id_in, options.initial_peers):
        raise JoinError(IDENTITY_IN_USE.format(identity.id))
    if options.invitation is not None and options.invitation.grant.observer:
        raise JoinError(f"Could not join: {REFUSALS['observer']}.")
    same_swarm = set(options.initial_peers) & set(folder.memory.initial_peers)
    folder.remember(initial_peers=options.initial_peers, neighbours=folder.memory.neighbours if same_swarm else [])
    with closing(start_visitor_node(options.invitation, use_ipfs=options.use_ipfs)) as visitor:
        seeds = enter(visitor, options.initial_peers, options.join_timeout, spares=folder.memory.neighbours)
        run = _find_run(visitor, seeds, options, folder, need_owner)
        if identity.id == run.owner or identity_is_live(visitor, identity, run.run_id):
            raise JoinError(IDENTITY_IN_USE.format(identity.id))
        addresses = _choose_addresses(visitor, seeds, options, listening)
    Credentials(folder).keep_invitation(options.invitation, options.initial_peers)
    return start_node(folder, options, options.invitation, traffic=_traffic(options), **addresses), run, seeds


def _traffic(options: PeerOptions) -> Traffic:
    return Traffic(options.max_upload, options.max_download)


def _find_run(node: "Node", seeds: list[str], options: PeerOptions, folder: StateFolder, need_owner: bool) -> Offer:
    timeout = options.join_timeout if seeds else 0
    return discover(node, seeds, options, remembered=folder.memory.owners, timeout=timeout, need_owner=need_owner)


def _choose_addresses(
    visitor: "Node", seeds: list[str], options: PeerOptions, listening: list[str]
) -> dict[str, list[str]]:
    """Where to listen and what to announce, by a dial-back test unless the user has arranged a way in."""
    addresses = {"host_maddrs": listening, "announce_maddrs": options.announce_maddrs}
    if options.announce_maddrs or options.nat_port_map or options.use_ipfs:
        return addresses
    reachable, seen_at = check_reachability(visitor, seeds, listening, [])
    if reachable and seen_at and reach_of(seen_at) == Reach.PUBLIC and not is_own_address(seen_at):
        return addresses | {"announce_maddrs": [seen_at]}  # a forwarded port, or a cloud's public address
    if reachable is not False:
        return addresses
    if options.use_auto_relay:
        logger.info("Others cannot dial this machine at {}, so they will reach it through a relay.", seen_at)
        return addresses | {"relays": seeds}
    logger.info(
        "Others cannot dial this machine at {}, so it joins in client mode: it trains and is counted as usual. "
        "In an all-reduce run, an open port or --use_auto_relay lets it help with averaging too.",
        seen_at,
    )
    return {"host_maddrs": [], "announce_maddrs": []}
