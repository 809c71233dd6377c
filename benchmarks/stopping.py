"""From a decision to its receipt, with many peers' long polls multiplexed over a few real nodes."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from measuring import LOOPBACK, RUN, check, elsewhere
from training import coordinator

from swarmpulse.schemas.calls import Offer
from swarmpulse.schemas.decision import Decisions
from swarmpulse.swarm.dht import hivemind
from swarmpulse.swarm.dht.auth import Auth
from swarmpulse.swarm.dht.broadcast_tree import BroadcastTree
from swarmpulse.swarm.dht.fork_safety import LiveCalls
from swarmpulse.swarm.network.subscriber import order_keys

CONNECTIONS = 10


def measure(peers: int) -> list[float]:
    """Each peer has the product's own listener and record store, and verifies the decision itself."""
    with elsewhere(coordinator) as remote:
        return sorted(asyncio.run(_measure(remote, peers)))


async def _measure(remote: Callable[..., Any], peers: int) -> list[float]:
    addresses, owner = remote("__getattribute__", "addresses"), remote("__getattribute__", "id")
    spec_key, decision_key = keys = order_keys(Offer(run_id=RUN, owner=owner), None)
    daemons, trees, lines = [], [], []
    try:
        for number in range(peers):
            if number < CONNECTIONS:
                daemons.append(await _daemon(addresses))
            trees.append(tree := BroadcastTree(daemons[number % CONNECTIONS], Auth(None), serves=False))
            source = hivemind.p2p.PeerID.from_base58(owner)
            lines.append(asyncio.create_task(tree.listen_to(source, keys, lambda: asyncio.sleep(0))))
        specs = await asyncio.gather(*(tree.news({spec_key: 0.0}, 120) for tree in trees))
        check(all(specs), "a peer never got the spec")
        await asyncio.sleep(3)  # until all are polling again

        async def receipt(tree: BroadcastTree) -> float:
            records = await tree.news({decision_key: 0.0}, 120)
            check(records and records[0].parse(Decisions).in_force[0].action == "stop", "a peer never got the stop")
            return time.time()

        receipts = asyncio.gather(*map(receipt, trees))
        await asyncio.sleep(0.2)
        decided_at = time.time()
        await asyncio.to_thread(remote, "stop")
        return [at - decided_at for at in await receipts]
    finally:
        for line in lines:
            line.cancel()
        await asyncio.gather(*(daemon.shutdown() for daemon in daemons))


async def _daemon(seeds: list[str]) -> Any:
    placing = {"dht_mode": "client", "no_listen": True, "host_maddrs": [LOOPBACK]}
    daemon = await hivemind.p2p.P2P.create(seeds, nat_port_map=False, startup_timeout=120, **placing)
    daemon._client.control._pending_calls = LiveCalls()
    return daemon
