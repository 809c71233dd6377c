"""Which run to join, and whose decisions to obey."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from loguru import logger

from swarmpulse.schemas.calls import PROTOCOL, Offer
from swarmpulse.swarm.network.options import NetworkOptions
from swarmpulse.swarm.protocol.addresses import peer_id_in
from swarmpulse.swarm.protocol.identity import public_key_of
from swarmpulse.swarm.protocol.records import report_keys
from swarmpulse.swarm.runtime.errors import JoinError
from swarmpulse.swarm.runtime.waiting import wait_until

if TYPE_CHECKING:
    from swarmpulse.swarm.dht.node import Node


def discover(
    node: "Node",
    seeds: list[str],
    options: NetworkOptions,
    *,
    remembered: Mapping[str, str] | None = None,
    timeout: float = 0.0,
    need_owner: bool = False,
) -> Offer:
    """The run to join. The seeds supply the run ID or owner if the user did not; an unknown owner stays None."""
    if options.invitation is not None:
        return Offer(run_id=options.invitation.policy.run_id, owner=options.invitation.policy.owner)
    run_id = options.run_id
    owner = options.pinned_owner
    if run_id and owner:
        return Offer(run_id=run_id, owner=owner)

    def ask() -> Offer | None:
        offers = ask_for_offers(node, seeds)
        found = choose(offers, run_id, owner, remembered or {}, {peer_id_in(seed) for seed in seeds})
        return found if found and (found.owner or not need_owner) else None

    run = ask()
    if run is None and timeout > 0:
        logger.info("The initial peers know of no coordinator yet. Waiting for up to {:.0f} s.", timeout)
        run = wait_until(ask, timeout, period=0.5)
    if run is None:
        raise JoinError(
            "The initial peers know of no coordinator. Start one, or name the run with --run_id and --coordinator."
        )
    return run


def ask_for_offers(node: "Node", seeds: list[str]) -> set[Offer]:
    """The runs that the seeds know of. Raises `JoinError` if only nodes of another protocol version answer."""
    hellos = [hello for peer_id in dict.fromkeys(map(peer_id_in, seeds)) if (hello := node.hello(peer_id))]
    ours = [hello for hello in hellos if hello.protocol == PROTOCOL]
    if hellos and not ours:
        if hellos[0].protocol > PROTOCOL:
            raise JoinError("The initial peers run a newer swarmpulse. Upgrade yours.")
        raise JoinError("The initial peers run an older swarmpulse. Ask the organiser to upgrade.")
    return {offer for hello in ours for offer in hello.runs if _can_sign(offer.owner)}


def offers_nearby(node: "Node", run_id: str) -> set[Offer]:
    """The runs that our neighbours know of, for when the seeds are plain hivemind nodes."""
    node.fetch_reports(report_keys(run_id))  # only to meet the nodes that hold this run's reports
    return ask_for_offers(node, node.neighbours())


def choose(
    offers: set[Offer], run_id: str | None, owner: str | None, remembered: Mapping[str, str], seed_ids: set[str]
) -> Offer | None:
    matching = {each for each in offers if run_id in (None, each.run_id) and owner in (None, each.owner)}
    if offers and not matching:
        wanted = f"run {run_id}" if run_id else f"run of coordinator {owner}"
        raise JoinError(f"The initial peers know of no {wanted}. They offer: {_listed(offers)}.")
    # An owner that we have obeyed before is replaced only by one that is itself a seed, not on another node's word.
    owned = {each for each in matching if each.owner}
    in_person = {each for each in owned if each.owner in seed_ids}
    changed = {each for each in owned - in_person if remembered.get(each.run_id, each.owner) != each.owner}
    if changed and changed == owned:
        raise JoinError(
            f"This run had another coordinator, {remembered[next(iter(changed)).run_id]}, when you last joined it. "
            f"If you trust the new one, add: {_listed(changed)}."
        )
    candidates = owned - changed
    candidates |= {each for each in matching - owned if all(each.run_id != other.run_id for other in candidates)}
    if len(candidates) > 1:
        raise JoinError(f"The initial peers offer more than one run. Add one of: {_listed(candidates)}.")
    found = next(iter(candidates), Offer(run_id=run_id) if run_id else None)
    return found and Offer(run_id=found.run_id, owner=found.owner or remembered.get(found.run_id))


def flags_for(offer: Offer) -> list[str]:
    return ["--run_id", offer.run_id, *(["--coordinator", offer.owner] if offer.owner else [])]


def _listed(offers: set[Offer]) -> str:
    return "; ".join(sorted(" ".join(flags_for(offer)) for offer in offers))


def _can_sign(owner: str | None) -> bool:
    try:
        return owner is None or bool(public_key_of(owner))
    except ValueError:
        return False
