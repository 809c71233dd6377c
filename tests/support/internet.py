"""A small Internet of network namespaces, with no route to anything outside it.

    server 11.0.0.1 ── 11.0.0.2 router 192.168.7.1 ── 192.168.7.2 laptop

The router masquerades and drops unasked connections. libp2p relays only through addresses that look public.
"""

import contextlib
import os
import shutil
import subprocess

SERVER = "11.0.0.1"
RULES = """
table ip home {
  chain out { type nat hook postrouting priority 100; oifname "wan" masquerade; }
  chain forwarded { type nat hook prerouting priority -100; iifname "wan" tcp dport 4001 dnat to 192.168.7.2; }
  chain in { type filter hook input priority 0; iifname "wan" drop; }
}
"""


def can_build():
    return os.geteuid() == 0 and all(shutil.which(tool) for tool in ("ip", "nft"))


@contextlib.contextmanager
def internet():
    """Yields the command prefix for each of the three hosts."""
    server, router, laptop = names = [f"sp{os.getpid()}-{host}" for host in ("server", "router", "laptop")]
    inside = {name: ["ip", "netns", "exec", name] for name in names}
    try:
        for command in [
            *(f"netns add {name}" for name in names),
            *(f"-n {name} link set lo up" for name in names),
            f"-n {router} link add name wan type veth peer name eth netns {server}",
            f"-n {router} link add name lan type veth peer name eth netns {laptop}",
            f"-n {server} address add {SERVER}/24 dev eth",
            f"-n {router} address add 11.0.0.2/24 dev wan",
            f"-n {router} address add 192.168.7.1/24 dev lan",
            f"-n {laptop} address add 192.168.7.2/24 dev eth",
            *(
                f"-n {name} link set {link} up"
                for name, link in zip([*names, router], ["eth", "wan", "eth", "lan"], strict=True)
            ),
            f"-n {laptop} route add default via 192.168.7.1",
        ]:
            subprocess.run(["ip", *command.split()], check=True)
        subprocess.run([*inside[router], "sh", "-c", "echo 1 > /proc/sys/net/ipv4/ip_forward"], check=True)
        subprocess.run([*inside[router], "nft", "-f", "-"], input=RULES, text=True, check=True)
        yield tuple(inside.values())
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], check=False)
