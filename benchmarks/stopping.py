"""From a decision to its receipt, with many peers' long polls multiplexed over a few real nodes."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from measuring import LOOPBACK, RUN, check, elsewhere
from training import coordinator

from swarmpulse.schemas.calls import WATCH, Offer
from swarmpulse.schemas.decision import Decisions
from swarmpulse.swarm.core.load import load_for
from swarmpulse.swarm.follower import order_keys
from swarmpulse.swarm.hive import hivemind
from swarmpulse.swarm.hive.children import LiveCalls
from swarmpulse.swarm.hive.gate import Gate
from swarmpulse.swarm.hive.relay import Relay

CONNECTIONS = 10


def measure(peers: int, *, own_daemons: bool = False) -> list[float]:
    """Each peer has the product's own listener and shelf, and verifies the decision itself.

    With `own_daemons`, each also has its own daemon and connections, and every eighth passes decisions on.
    """
    with elsewhere(coordinator) as remote:
        return sorted(asyncio.run(_measure(remote, peers, own_daemons)))


async def _measure(remote: Callable[..., Any], peers: int, own_daemons: bool) -> list[float]:
    addresses, owner = remote("__getattribute__", "addresses"), remote("__getattribute__", "id")
    spec_key, decision_key = keys = order_keys(Offer(run_id=RUN, owner=owner), None)
    daemons, relays, lines = [], [], []
    try:
        for number in range(peers):
            serves = own_daemons and number % 8 == 0
            if own_daemons or number < CONNECTIONS:
                daemons.append(await _daemon(addresses, serves))
            daemon = daemons[number % len(daemons)]
            relays.append(relay := Relay(daemon, Gate(None), serves=serves))
            if serves:
                load = load_for(None, volunteer=True)
                relay.room, relay.shelf.report_quota = load.listeners, load.reports
                await daemon._client.add_unary_handler(WATCH, relay.answer_watch)
            source = hivemind.p2p.PeerID.from_base58(owner)
            lines.append(asyncio.create_task(relay.listen_to(source, keys, lambda: asyncio.sleep(0))))
        specs = await asyncio.gather(*(relay.news({spec_key: 0.0}, 120) for relay in relays))
        check(all(specs), "a peer never got the spec")
        await asyncio.sleep(150 if own_daemons else 3)  # all poll again; the daemon trims connections after 2 minutes

        async def receipt(relay: Relay) -> float:
            records = await relay.news({decision_key: 0.0}, 120)
            check(records and records[0].parse(Decisions).standing[0].action == "stop", "a peer never got the stop")
            return time.time()

        receipts = asyncio.gather(*map(receipt, relays))
        await asyncio.sleep(0.2)
        decided_at = time.time()
        await asyncio.to_thread(remote, "stop")
        return [at - decided_at for at in await receipts]
    finally:
        for line in lines:
            line.cancel()
        await asyncio.gather(*(daemon.shutdown() for daemon in daemons))


async def _daemon(seeds: list[str], serves: bool) -> Any:
    placing = {"dht_mode": "server" if serves else "client", "no_listen": not serves, "host_maddrs": [LOOPBACK]}
    daemon = await hivemind.p2p.P2P.create(seeds, nat_port_map=False, startup_timeout=120, **placing)
    daemon._client.control._pending_calls = LiveCalls()
    return daemon
