"""Starting a node, getting it into the swarm, and printing its join line."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from loguru import logger

from swarmpulse.schemas.text import printable
from swarmpulse.swarm.network.options import NodeOptions
from swarmpulse.swarm.network.ports import listening_addresses
from swarmpulse.swarm.protocol.addresses import Reach, join_line, most_reachable, reach_of
from swarmpulse.swarm.protocol.admission import Invitation
from swarmpulse.swarm.protocol.credentials import Credentials
from swarmpulse.swarm.protocol.run_key import with_key
from swarmpulse.swarm.runtime.errors import JoinError
from swarmpulse.swarm.runtime.logs import adopt_library_logs
from swarmpulse.swarm.runtime.state_folder import StateFolder
from swarmpulse.swarm.runtime.system import require_posix
from swarmpulse.swarm.runtime.traffic import Traffic
from swarmpulse.swarm.runtime.waiting import wait_until

if TYPE_CHECKING:
    from swarmpulse.swarm.dht.node import Node

_GRACE_FOR_SLOWER_SEEDS = 3.0
_TIME_TO_FIND_RELAY = 10.0
_REACH_WARNINGS = {
    Reach.LOOPBACK: "Only this machine can use the join line. For others, use --host_maddrs /ip4/0.0.0.0/tcp/0.",
    Reach.PRIVATE: "The join line has a private address, so it works only inside this network. "
    "For the Internet, forward the port and name the public address with --announce_maddrs.",
}


def start_fixed_node(
    folder: StateFolder, options: NodeOptions, invitation: Invitation | None
) -> tuple["Node", list[str]]:
    """Start a node at its last address, since others rely on it. Returns it with its given or remembered seeds."""
    memory = folder.memory
    host_maddrs = listening_addresses(options.host_maddrs, memory.host_maddrs)
    announce_maddrs = options.announce_maddrs or ([] if options.host_maddrs else memory.announce_maddrs)
    seeds = options.initial_peers or memory.initial_peers
    folder.remember(host_maddrs=host_maddrs, announce_maddrs=announce_maddrs)
    placing = {"host_maddrs": host_maddrs, "announce_maddrs": announce_maddrs}
    return start_node(folder, options, invitation, serves_as_relay=not options.use_auto_relay, **placing), seeds


def start_node(folder: StateFolder, options: NodeOptions, invitation: Invitation | None, **placing: Any) -> "Node":
    settings = options.model_dump(include={"use_ipfs", "use_auto_relay", "nat_port_map"})
    return _node(invitation, identity_path=Credentials(folder).transport_key_path(), **settings, **placing)


def start_visitor_node(invitation: Invitation | None, *, use_ipfs: bool = False) -> "Node":
    """Start a short-lived client node, which stores nothing for others and has no lasting identity."""
    return _node(invitation, use_ipfs=use_ipfs)


def attach_node(dht: object, traffic: Traffic) -> "Node":
    return _node(None, dht, traffic)


def _node(invitation: Invitation | None, dht: object = None, traffic: Traffic | None = None, **network: Any) -> "Node":
    require_posix()
    from swarmpulse.swarm.dht.node import Node  # imports torch, which takes seconds
    from swarmpulse.swarm.dht.process import Network

    adopt_library_logs()
    return Node(Network(**network) if dht is None else None, invitation=invitation, dht=dht, traffic=traffic)


class _Attempts(NamedTuple):
    """The state of our attempts to dial the seeds. Spare addresses count only in `connected` and `is_hopeless`."""

    connected: list[str]
    problems: dict[str, str]
    all_tried: bool
    is_hopeless: bool


def _attempts(node: "Node", seeds: list[str]) -> _Attempts:
    states = node.seeds()
    problems = {seed: printable(problem) for seed in seeds if (problem := states[seed].problem)}
    return _Attempts(
        connected=[address for address, state in states.items() if state.connected],
        problems=problems,
        all_tried=all(states[seed].connected or seed in problems for seed in seeds),
        is_hopeless=all(state.hopeless for state in states.values()),
    )


def enter(node: "Node", seeds: list[str], timeout: float, spares: Sequence[str] = ()) -> list[str]:
    """Wait until a seed answers, and return those that did. `spares` are tried once every seed has failed."""
    node.add_seeds(seeds)
    give_up = time.monotonic() + timeout
    untried = [spare for spare in spares if spare not in seeds]
    told: dict[str, str] = {}

    def outcome() -> _Attempts | None:
        attempts = _attempts(node, seeds)
        if not attempts.connected and attempts.all_tried and untried:
            node.add_seeds(untried)
            untried.clear()
            return None
        if attempts.connected or attempts.is_hopeless:
            return attempts
        for seed, problem in attempts.problems.items() - told.items():
            logger.warning(
                "Cannot reach {}: {}. Trying again for up to {:.0f} s (--join_timeout).", seed, problem, timeout
            )
            told[seed] = problem
        return None

    attempts = wait_until(outcome, timeout) or _attempts(node, seeds)
    if attempts.connected and not attempts.all_tried:
        wait_until(lambda: _attempts(node, seeds).all_tried, min(_GRACE_FOR_SLOWER_SEEDS, give_up - time.monotonic()))
        attempts = _attempts(node, seeds)
    connected, problems = attempts.connected, attempts.problems
    failures = {seed: problems.get(seed, "it did not answer in time") for seed in seeds if seed not in connected}
    if not connected:
        raise JoinError("Could not join. " + " ".join(f"{seed}: {problem}." for seed, problem in failures.items()))
    for seed, problem in failures.items():
        logger.warning("Joined without {}: {}.", seed, problem)
    return connected


def reenter(node: "Node", folder: StateFolder, seeds: list[str]) -> None:
    """After a restart, dial the seeds and last time's neighbours. None need answer: those still up also dial us."""
    node.add_seeds(seeds)
    node.dial_once(folder.memory.neighbours + seeds)


def announce(node: "Node", *flags: str, use_ipfs: bool = False) -> str:
    """Log a listening node's addresses, and print its join line."""
    if node.relayed:
        wait_until(lambda: any("/p2p-circuit" in each for each in node.addresses()), _TIME_TO_FIND_RELAY)
    addresses = node.addresses()
    if node.relayed and not any("/p2p-circuit" in each for each in addresses):
        logger.warning("No relay has taken this peer. It needs a coordinator or bootstrap node with a public address.")
    logger.info("Visible multiaddrs: {}", " ".join(with_key(addresses, node.key)))
    if node.invite_only:
        logger.info("The run is invite-only, so the join line needs an --invitation, from `swarmpulse invite`.")
    if use_ipfs:
        return print_join_line(node, [f"/p2p/{node.id}"], "--use_ipfs", *flags)
    best = most_reachable(addresses)
    if warning := _REACH_WARNINGS.get(reach_of(best)):
        logger.warning(warning)
    return print_join_line(node, [best], *flags)


def print_join_line(node: "Node", addresses: list[str], *flags: str) -> str:
    line = join_line(with_key(addresses, node.key), *flags)
    print(line, flush=True)
    return line
