"""A server and some homes in network namespaces, with no route to anything else. It needs root and iproute2."""

import json
import os
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

UP, DOWN = "10mbit", "50mbit"


class Host(NamedTuple):
    namespace: str
    ip: str

    def command(self, *words: object) -> list[str]:
        return ["ip", "netns", "exec", self.namespace, *map(str, words)]

    def wire_bytes(self) -> tuple[int, int]:
        """Sent and received, with all headers."""
        (link,) = json.loads(subprocess.check_output(["ip", "-n", self.namespace, "-j", "-s", "link", "show", "eth"]))
        return link["stats64"]["tx"]["bytes"], link["stats64"]["rx"]["bytes"]


@contextmanager
def home_network(homes: int) -> Iterator[list[Host]]:
    """The server comes first, and routes between the homes. The links have a rate, but no delay and no loss."""
    server = Host(f"bench{os.getpid()}-server", "11.0.0.1")
    hosts = [server, *(Host(f"bench{os.getpid()}-home{n}", f"11.0.{n}.2") for n in range(1, homes + 1))]
    with ExitStack() as stack:
        for host in hosts:
            subprocess.run(["ip", "netns", "add", host.namespace], check=True)
            stack.callback(subprocess.run, ["ip", "netns", "delete", host.namespace], check=False)
            _run(host, "ip link set lo up")
        _run(server, f"ip address add {server.ip}/32 dev lo")
        subprocess.run(server.command("sh", "-c", "echo 1 > /proc/sys/net/ipv4/ip_forward"), check=True)
        for number, home in enumerate(hosts[1:], 1):
            _run(server, f"ip link add name to{number} type veth peer name eth netns {home.namespace}")
            for host, link, ip, rate in (server, f"to{number}", f"11.0.{number}.1", DOWN), (home, "eth", home.ip, UP):
                _run(host, f"ip address add {ip}/24 dev {link}")
                _run(host, f"ip link set {link} gso_max_segs 1 up")  # so that each packet's headers are counted
                _run(host, f"tc qdisc add dev {link} root tbf rate {rate} burst 32kb latency 100ms")
            _run(home, f"ip route add default via 11.0.{number}.1")
        yield hosts


def _run(host: Host, command: str) -> None:
    subprocess.run(host.command(*command.split()), check=True)
