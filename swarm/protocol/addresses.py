"""Multiaddrs as people paste them, and the line that lets another peer join."""

import ipaddress
import re
import shlex
from collections.abc import Iterable, Sequence
from enum import IntEnum

from multiaddr import Multiaddr
from multiaddr.exceptions import Error as MultiaddrError

from swarmpulse.schemas.text import visible
from swarmpulse.swarm.protocol.run_key import SEPARATOR, split_keys

MAX_ADDRESSES = 64
_MAX_LENGTH = 512
_SEPARATORS = re.compile(r"""[\s,;'"`()\[\]<>\u2018\u2019\u201c\u201d]+""")
_MEANT_AS_ADDRESS = re.compile(r"/(ip\w*|dns\w*|tcp|udp|p2p)/|(\d\.\d+\.\d+|localhost):\d+$", re.IGNORECASE)
_WHERE = "copy the whole address from the join line that the coordinator or any peer prints"


class Reach(IntEnum):
    """From how far away an address can be dialled."""

    PUBLIC = 0
    RELAYED = 1
    PRIVATE = 2
    LOOPBACK = 3


def parse_addresses(value: object, *, of_peers: bool) -> list[str]:
    """Addresses from a string or a list, however they are separated or quoted.

    With `of_peers`, each must end in a peer ID, optionally followed by a run's key, which `split_keys` takes off.
    """
    items = value if isinstance(value, list | tuple | set) else [value]
    text = " ".join(str(item) for item in items)
    if len(text) > MAX_ADDRESSES * _MAX_LENGTH:
        raise ValueError(f"it is too long; give at most {MAX_ADDRESSES} addresses")
    text = visible(text).replace("/ipfs/", "/p2p/")  # libp2p's older name for /p2p/
    words = list(dict.fromkeys(word for word in _SEPARATORS.split(text) if word))
    if of_peers and any("/p2p/" in word for word in words):  # a whole line from a log or a chat
        if flags := [flag for flag in ("--run_id", "--coordinator", "--invitation") if flag in words]:
            raise ValueError(f"it holds more flags of a join line. Give {' and '.join(flags)} separately")
        words = [word for word in words if _MEANT_AS_ADDRESS.search(word)]
    if not words:
        raise ValueError("it is empty; " + (_WHERE if of_peers else "give an address like /ip4/0.0.0.0/tcp/31337"))
    if len(words) > MAX_ADDRESSES:
        raise ValueError(f"it has {len(words)} addresses; give at most {MAX_ADDRESSES}")
    parts = [word.rstrip("/.").partition(SEPARATOR) if SEPARATOR in word else (word, "", "") for word in words]
    addresses = [_check(address, of_peers) + separator + key for address, separator, key in parts]
    split_keys(addresses)  # raises if a key is malformed
    return addresses


def _check(address: str, of_peers: bool) -> str:
    address = address.rstrip("/.") or address
    if re.search(r"/p2p/\w+/k(ey?)?$", address):
        raise ValueError(f"{address!r:.200} is cut short before its key; {_WHERE}")
    shown = f"{address!r:.200}"
    if not _is_multiaddr(address):
        corrected = _correct(address)
        if not _is_multiaddr(corrected):
            example = "/ip4/203.0.113.5/tcp/31337" + (f"/p2p/12D3KooW...; {_WHERE}" if of_peers else "")
            raise ValueError(f"{shown} is not a multiaddr, or is cut short. One looks like {example}")
        if of_peers and "/p2p/" not in corrected:
            raise ValueError(f"{shown} has no peer ID. It should read {corrected}/p2p/ID; {_WHERE}")
        raise ValueError(f"{shown} is not a multiaddr. Did you mean {corrected}")
    has_id = address.split("/")[-2] == "p2p"
    if of_peers and not has_id:
        raise ValueError(f"{shown} lacks the /p2p/ID at its end; {_WHERE}")
    if not of_peers and has_id:
        raise ValueError(f"{shown} is one of this machine's addresses, so leave out its /p2p/ part")
    if not address.startswith(("/p2p/", "/dnsaddr/")) and port_of(address) is None:
        raise ValueError(f"{shown} has no port. Add one after the host, like /tcp/31337")
    return address


def _is_multiaddr(address: str) -> bool:
    if not address.startswith("/") or len(address) > _MAX_LENGTH or not address.isascii() or not address.isprintable():
        return False
    try:
        return bool(Multiaddr(address).protocols())
    except (MultiaddrError, ValueError, LookupError):
        return False


def _correct(address: str) -> str:
    if host_and_port := re.fullmatch(r"(?:\w+://)?([\w.-]+):(\d+)(/.*)?", address):
        host, port, rest = host_and_port.groups("")
        address = f"/ip/{host}/tcp/{port}{rest}"
    parts = address.lstrip("/").split("/")
    if len(parts) >= 2 and parts[0].lower() in ("ip", "ip4", "ip6", "ipv4", "ipv6"):
        parts[1] = "127.0.0.1" if parts[1] == "localhost" else parts[1]
        if ip := _ip(parts[1]):
            parts[0] = f"ip{ip.version}"
        elif re.search("[a-zA-Z]", parts[1]):
            parts[0] = "dns4"
    return "/" + "/".join(part.lower() if part.lower() in ("tcp", "udp", "p2p") else part for part in parts)


def _ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def port_of(address: str) -> int | None:
    parts = address.split("/")
    return int(parts[4]) if len(parts) > 4 and parts[3] in ("tcp", "udp") and parts[4].isdigit() else None


def peer_id_in(address: str) -> str:
    """The peer ID at the end of an address. A relay address has two, and the first is the relay's."""
    return address.partition(SEPARATOR)[0].rsplit("/", 1)[-1]


def reach_of(address: str) -> Reach:
    host = address.split("/")[2]
    ip = _ip(host)
    if host == "localhost" or (ip and (ip.is_loopback or ip.is_link_local or ip.is_unspecified)):
        return Reach.LOOPBACK
    if "/p2p-circuit" in address:
        return Reach.RELAYED
    return Reach.PRIVATE if ip and not ip.is_global else Reach.PUBLIC


def most_reachable(addresses: Iterable[str]) -> str:
    """The address with the widest reach. Ties go to IPv4 and TCP, which pass through the most networks."""
    return min(addresses, key=lambda address: (reach_of(address), address.startswith("/ip6"), "/tcp/" not in address))


def local_address(host_maddrs: Sequence[str], peer_id: str) -> str:
    """Where a node that listens at these addresses is reached from its own machine, whatever it announces."""
    address = min(host_maddrs, key=lambda each: "/tcp/" not in each)
    return address.replace("/0.0.0.0/", "/127.0.0.1/").replace("/ip6/::/", "/ip6/::1/") + f"/p2p/{peer_id}"


def join_line(addresses: Sequence[str], *flags: str) -> str:
    return shlex.join(["swarmpulse", "peer", "--initial_peers", *addresses, *flags])
