import socket

import pytest

from support import peer_id
from swarmpulse import ConfigError
from swarmpulse.swarm.addresses import most_reachable, parse_addresses, peer_id_in, port_of
from swarmpulse.swarm.ports import listening_addresses

ID, OTHER = peer_id(1), peer_id(2)
A, B = f"/ip4/127.0.0.1/tcp/31337/p2p/{ID}", f"/ip6/::1/tcp/31337/p2p/{OTHER}"


@pytest.mark.parametrize("pasted", [[A, B], f"{A},{B}", f'"{A} {B}"', f"['{A}', '{B}']", [f" {A} ", A, f"{B}\n"]])
def test_pasted_lists(pasted):
    assert parse_addresses(pasted, of_peers=True) == [A, B]


@pytest.mark.parametrize(
    "address",
    [
        f"/dns/example.org/tcp/1/p2p/{ID}",
        f"/dns4/example.org/tcp/1/p2p/{ID}",
        f"/ip4/127.0.0.1/udp/1/quic/p2p/{ID}",
        f"/ip4/127.0.0.1/udp/1/quic-v1/p2p/{ID}",
        f"/ip4/127.0.0.1/tcp/1/p2p/{OTHER}/p2p-circuit/p2p/{ID}",
    ],
)
def test_other_transports(address):
    assert parse_addresses(address, of_peers=True) == [address]
    assert peer_id_in(address) == ID


@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        (f"/ip/127.0.0.1/tcp/31337/p2p/{ID}", f"Did you mean {A}"),
        (f"/ip4/localhost/tcp/31337/p2p/{ID}", f"Did you mean {A}"),
        (A[1:], f"Did you mean {A}"),
        ("127.0.0.1:31337", "/ip4/127.0.0.1/tcp/31337/p2p/ID; copy the whole address from the join line"),
        ("/ip4/127.0.0.1/tcp/31337", "lacks the /p2p/ID"),
        (f"/ip4/127.0.0.1/p2p/{ID}", "has no port"),
        (A[:-5], "cut short"),
        ("", "empty"),
        ("/", "not a multiaddr"),
        ("x " * 100_000, "too long"),
    ],
    ids=lambda value: value[:30],
)
def test_mistakes_come_with_their_fix(typed, advice):
    with pytest.raises(ValueError) as error:
        parse_addresses(typed, of_peers=True)
    assert advice in str(error.value)


def test_the_most_reachable_address_is_public_then_private_then_loopback():
    ranked = [f"/ip4/{host}/tcp/1/p2p/{ID}" for host in ("8.8.8.8", "192.168.1.5", "127.0.0.1")]
    for best in range(3):
        assert most_reachable(reversed(ranked[best:])) == ranked[best]


def test_a_port_is_chosen_once_and_then_kept():
    first = listening_addresses(["/ip4/127.0.0.1/tcp/0"], [])
    assert 1024 <= port_of(first[0]) < 32768  # where no outgoing connection can take it meanwhile
    assert listening_addresses(["/ip4/127.0.0.1/tcp/0"], first) == listening_addresses([], first) == first


def test_a_port_that_another_daemon_would_share_is_refused():
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as daemon:
        port = daemon.getsockname()[1]
        with pytest.raises(ConfigError, match=f"Port {port} is already in use"):
            listening_addresses([f"/ip4/127.0.0.1/tcp/{port}"], [])
