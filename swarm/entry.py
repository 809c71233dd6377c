"""Starting a node, getting it into the swarm, and telling others how to follow."""

import time
from typing import TYPE_CHECKING

from loguru import logger

from swarmpulse.schemas.base import printable
from swarmpulse.swarm.addresses import Reach, join_line, most_reachable, reach_of
from swarmpulse.swarm.errors import JoinError
from swarmpulse.swarm.folder import StateFolder
from swarmpulse.swarm.logs import adopt_library_logs
from swarmpulse.swarm.options import NodeOptions
from swarmpulse.swarm.ports import listening_addresses

if TYPE_CHECKING:
    from swarmpulse.swarm.hive.node import Node

_GRACE_FOR_SLOWER_SEEDS = 3.0
_REACH_WARNINGS = {
    Reach.LOOPBACK: "Only this machine can use the join line. For others, use --host_maddrs /ip4/0.0.0.0/tcp/0.",
    Reach.PRIVATE: "The join line has a private address, so it works only inside this network. "
    "For the Internet, forward the port and name the public address with --announce_maddrs.",
}


def start_peer_node(folder: StateFolder, options: NodeOptions, *, client_mode: bool) -> "Node":
    return _start(folder, options, [] if client_mode else listening_addresses(options.host_maddrs, []))


def start_fixed_node(folder: StateFolder, options: NodeOptions) -> tuple["Node", list[str]]:
    """A node that others rely on comes back at the same address. Returns it with its seeds, which last too."""
    memory = folder.memory
    host_maddrs = listening_addresses(options.host_maddrs, memory.host_maddrs)
    announce_maddrs = options.announce_maddrs or ([] if options.host_maddrs else memory.announce_maddrs)
    seeds = options.initial_peers or memory.initial_peers
    folder.remember(host_maddrs=host_maddrs, announce_maddrs=announce_maddrs, initial_peers=seeds)
    return _start(folder, options.model_copy(update={"announce_maddrs": announce_maddrs}), host_maddrs), seeds


def attach_node(dht: object) -> "Node":
    return _node_class()(dht=dht)


def start_visitor_node(*, use_ipfs: bool = False) -> "Node":
    """A passing client that stores nothing for others and has no lasting identity."""
    return _node_class()(use_ipfs=use_ipfs)


def _start(folder: StateFolder, options: NodeOptions, host_maddrs: list[str]) -> "Node":
    return _node_class()(
        identity_path=folder.transport_key_path(),
        host_maddrs=host_maddrs,
        announce_maddrs=options.announce_maddrs,
        use_ipfs=options.use_ipfs,
        use_auto_relay=options.use_auto_relay,
        nat_port_map=options.nat_port_map,
    )


def _node_class() -> type["Node"]:
    from swarmpulse.swarm.hive.node import Node  # imports torch, which takes seconds

    adopt_library_logs()
    return Node


def enter(node: "Node", seeds: list[str], timeout: float) -> list[str]:
    """Wait until a seed answers, and return those that did."""
    node.add_seeds(seeds)
    give_up = time.monotonic() + timeout
    told: dict[str, str] = {}
    while True:
        states = {seed: state for seed, state in node.seeds().items() if seed in seeds}
        connected = [seed for seed, (up, _) in states.items() if up]
        problems = {seed: printable(problem) for seed, (_, problem) in states.items() if problem}
        if connected:
            give_up = min(give_up, time.monotonic() + _GRACE_FOR_SLOWER_SEEDS)
        if (connected and len(connected) + len(problems) >= len(seeds)) or time.monotonic() >= give_up:
            break
        for seed, problem in problems.items() - told.items():
            logger.warning("Cannot reach {}: {}. Trying again for up to {:.0f} s.", seed, problem, timeout)
            told[seed] = problem
        time.sleep(0.05)
    failures = {seed: problems.get(seed, "it did not answer in time") for seed in seeds if seed not in connected}
    if not connected:
        raise JoinError("Could not join. " + " ".join(f"{seed}: {problem}." for seed, problem in failures.items()))
    for seed, problem in failures.items():
        logger.warning("Joined without {}: {}.", seed, problem)
    return connected


def reenter(node: "Node", folder: StateFolder, seeds: list[str]) -> None:
    """After a restart, call on the nodes of last time. They may all have left, and those who have not also dial us."""
    node.add_seeds(seeds)
    node.call_on(folder.memory.neighbours + seeds)


def announce(node: "Node", *flags: str, use_ipfs: bool = False) -> str:
    """Log a listening node's addresses, and print its join line."""
    addresses = node.addresses()
    logger.info("Visible multiaddrs: {}", " ".join(addresses))
    if use_ipfs:
        return print_join_line([f"/p2p/{node.id}"], "--use_ipfs", *flags)
    best = most_reachable(addresses)
    if warning := _REACH_WARNINGS.get(reach_of(best)):
        logger.warning(warning)
    return print_join_line([best], *flags)


def print_join_line(addresses: list[str], *flags: str) -> str:
    line = join_line(addresses, *flags)
    print(line, flush=True)
    return line


def remember_neighbours(node: "Node", folder: StateFolder) -> None:
    """They are the way back into the swarm after a restart, and for `swarmpulse stop` while the coordinator is down."""
    if neighbours := node.neighbours():
        folder.remember(neighbours=neighbours)
