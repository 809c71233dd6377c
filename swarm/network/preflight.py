"""Checks through a short-lived client before a peer starts its own node: can it be dialled, is its identity free?"""

import contextlib
import secrets
import socket
import time
from typing import TYPE_CHECKING, NamedTuple

from loguru import logger

from swarmpulse.schemas.calls import DialBack
from swarmpulse.schemas.report import Report
from swarmpulse.swarm.metrics.account import CLOCK_TOLERANCE
from swarmpulse.swarm.protocol.addresses import peer_id_in, port_of
from swarmpulse.swarm.protocol.identity import Identity
from swarmpulse.swarm.protocol.records import Kind, Rejected, key_for, verify
from swarmpulse.swarm.runtime.waiting import wait_until

if TYPE_CHECKING:
    from swarmpulse.swarm.dht.node import Node

_SEEDS_TO_ASK = 3


class Reachability(NamedTuple):
    reachable: bool | None
    """None if no initial peer could try."""
    seen_at: str | None = None
    """The multiaddr that was dialled."""


def check_reachability(visitor: "Node", seeds: list[str], host_maddrs: list[str], announced: list[str]) -> Reachability:
    """Listens on our port for a moment, and asks the seeds to connect to it afresh.

    hivemind's own check goes back over the connection that we opened, so it passes behind any NAT.
    """
    own = next((each for each in host_maddrs if "/tcp/" in each), None)
    found = Reachability(None)
    if own is None:
        return found
    _, family, host, _, port = own.split("/")[:5]
    outside_port = next((port_of(each) for each in announced if "/tcp/" in each), None) or int(port)
    with socket.create_server(
        (host, int(port)), family=socket.AF_INET6 if family == "ip6" else socket.AF_INET
    ) as listener:
        listener.settimeout(0.5)
        for seed in seeds[:_SEEDS_TO_ASK]:
            probe = DialBack(port=outside_port, token=secrets.token_hex(8))
            dialled = visitor.dial_back(peer_id_in(seed), probe)
            if dialled is not None and (":" in dialled) == (family == "ip6"):
                found = Reachability(_token_arrives(listener, probe.token), f"/{family}/{dialled}/tcp/{outside_port}")
                if found.reachable:
                    break
    return found


def _token_arrives(listener: socket.socket, token: str) -> bool:
    with contextlib.suppress(OSError):
        for _ in range(8):  # peers that knew us before a restart may connect too
            with listener.accept()[0] as caller, contextlib.suppress(OSError):
                caller.settimeout(0.5)
                if caller.recv(len(token)) == token.encode():
                    return True
    return False


def identity_is_live(visitor: "Node", identity: Identity, run_id: str) -> bool:
    """Whether another process reports under our key. After a kill, finding out takes up to one report period."""
    first = _open_launches(visitor, identity, run_id)
    overdue_at = max((min(each.sent_at, time.time()) + each.period for each in first.values()), default=0.0)
    overdue_at += min(CLOCK_TOLERANCE, max((each.period for each in first.values()), default=0.0) + 1)
    if overdue_at <= time.time():
        return False
    logger.info("This identity reported a moment ago. Making sure that it has stopped.")

    def has_reported_again() -> bool:
        latest = _open_launches(visitor, identity, run_id)
        return any(launch not in first or each.sequence > first[launch].sequence for launch, each in latest.items())

    return wait_until(has_reported_again, overdue_at - time.time(), period=0.25)


def _open_launches(visitor: "Node", identity: Identity, run_id: str) -> dict[str, Report]:
    key = key_for(Kind.REPORT, run_id, identity.public_key)
    reports = []
    for raw in visitor.fetch_reports([key]).values[key]:
        with contextlib.suppress(Rejected):
            if identity.public_key in raw and (record := verify(raw, key, time.time())).signer == identity.public_key:
                reports.append(record.parse(Report))
    latest = {each.launch: each for each in sorted(reports, key=lambda each: each.sequence)}
    return {launch: each for launch, each in latest.items() if each.state != "left"}
