"""Choosing and checking ports before the daemon starts."""

import contextlib
import errno
import secrets
import socket

import psutil

from swarmpulse.swarm.protocol.addresses import port_of
from swarmpulse.swarm.runtime.errors import ConfigError

ALL_INTERFACES = "/ip4/0.0.0.0/tcp/0"
# Below the range from which systems take ports for outgoing connections. One of those could take a port of that range
# between our choosing it and the daemon's listening on it, or while a coordinator is down.
_QUIET_PORTS = range(10000, 32768)
_TRIES = 20


def listening_addresses(wanted: list[str], last_time: list[str]) -> list[str]:
    """The addresses to listen on: `wanted`, or else last time's. Port 0 becomes last time's port, or a free one."""
    earlier = {_with_port(address, 0): address for address in last_time}
    return [_choose(earlier.get(address, address)) for address in wanted or last_time or [ALL_INTERFACES]]


def _choose(address: str) -> str:
    for _ in range(_TRIES if port_of(address) == 0 else 0):
        with contextlib.suppress(ConfigError):
            return _try_binding(_with_port(address, secrets.choice(_QUIET_PORTS)))
    return _try_binding(address)


def _try_binding(address: str) -> str:
    """Check that the port is free. The daemon uses SO_REUSEPORT, so it would silently share one with another daemon."""
    parts = address.split("/")
    if parts[1] not in ("ip4", "ip6") or port_of(address) is None:
        raise ConfigError(f"Cannot listen on {address}. Give --host_maddrs an IP address, like {ALL_INTERFACES}.")
    family = socket.AF_INET if parts[1] == "ip4" else socket.AF_INET6
    try:
        with socket.socket(family, socket.SOCK_STREAM if parts[3] == "tcp" else socket.SOCK_DGRAM) as probe:
            if parts[3] == "tcp":
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # closed connections linger on the port
            probe.bind((parts[2], int(parts[4])))
            return _with_port(address, probe.getsockname()[1])
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise ConfigError(
                f"Port {parts[4]} is already in use on this machine. "
                "End the program that holds it, or choose another port with --host_maddrs."
            ) from None
        raise ConfigError(
            f"Cannot listen on {address}: {error.strerror}. --host_maddrs takes an address of this machine; "
            "the one that others dial goes in --announce_maddrs."
        ) from None


def _with_port(address: str, port: int) -> str:
    parts = address.split("/")
    return "/".join([*parts[:4], str(port), *parts[5:]])


def is_own_address(address: str) -> bool:
    host = address.split("/")[2]
    return any(each.address == host for interface in psutil.net_if_addrs().values() for each in interface)
