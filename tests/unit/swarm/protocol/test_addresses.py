import socket

import pytest

from support import peer_id
from swarmpulse import ConfigError
from swarmpulse.swarm.network.ports import listening_addresses
from swarmpulse.swarm.protocol.addresses import most_reachable, parse_addresses, peer_id_in, port_of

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


@pytest.mark.parametrize(
    "pasted",
    [
        "/ip4/10.0.0.1/tcp/1/ipfs/{}",
        "\x1b[2m12:00:01\x1b[0m INFO use \x1b[1;34m--initial_peers \x1b[32m/ip4/10.0.0.1/tcp/1/p2p/{}\x1b[0m\x1b[K",
        "^[[32m/ip4/10.0.0.1/tcp/1/p2p/{}^[[0m",
        "#033[38:5:2m/ip4/10.0.0.1/tcp/1/p2p/{}\ufffd[0m\u3164\u2800",
        "\x1b]8;;https://example.org\x1b\\/ip4/10.0.0.1/tcp/1/p2p/{}\x1b]8;;\x07\x1b(B\x1b[m",
        "[32m/ip4/10.0.0.1/tcp/1/p2p/{}[0m",
        "\ufeff\u200e/ip4/10.0.0.1/\u200btcp/1/p2\xadp/{}\u2060\xa0\u202c\r",
    ],
)
def test_an_address_is_taken_as_people_see_it(pasted):
    assert parse_addresses(pasted.format(peer_id(1)), of_peers=True) == [f"/ip4/10.0.0.1/tcp/1/p2p/{peer_id(1)}"]


def test_a_dnsaddr_has_no_port_but_needs_its_id():
    assert parse_addresses(f"/dnsaddr/example.org/ipfs/{peer_id(1)}", of_peers=True) == [
        f"/dnsaddr/example.org/p2p/{peer_id(1)}"
    ]
    with pytest.raises(ValueError, match="lacks the /p2p/ID"):
        parse_addresses("/dnsaddr/example.org", of_peers=True)
