"""Hosts in network namespaces, joined by a switch in this process that can delay, lose and block their packets.

It needs only TUN devices: not every kernel has netem. There is no route to anything else.
"""

import fcntl
import os
import random
import select
import struct
import subprocess
import threading
import time
from collections import deque

_TUNSETIFF, _IFF_TUN_NO_PI = 0x400454CA, 0x1001


def address_of(number):
    return f"10.9.0.{number + 1}"


class Wire:
    def __init__(self, hosts, delay=0.0, loss=0.0):
        self.delay, self.loss, self.cut_off = delay, loss, set()
        self._hosts, self._rng, self._closing = list(hosts), random.Random(0), False
        self._ports = [self._plug_in(number, host) for number, host in enumerate(self._hosts)]
        self._thread = threading.Thread(target=self._switch, daemon=True)
        self._thread.start()

    def close(self):
        self._closing = True
        self._thread.join()
        for host, port in zip(self._hosts, self._ports, strict=True):
            os.close(port)
            subprocess.run(["ip", "netns", "delete", host], check=True)

    def _plug_in(self, number, host):
        port = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
        fcntl.ioctl(port, _TUNSETIFF, struct.pack("16sH", b"wire", _IFF_TUN_NO_PI))
        for command in (
            f"netns add {host}",
            f"link set wire netns {host}",
            f"-n {host} address add {address_of(number)}/24 dev wire",
            f"-n {host} link set wire up",
            f"-n {host} link set lo up",
        ):
            subprocess.run(["ip", *command.split()], check=True)
        return port

    def _switch(self):
        on_the_way = deque()
        while not self._closing:
            wait = max(0.0, on_the_way[0][0] - time.monotonic()) if on_the_way else 0.1
            for port in select.select(self._ports, [], [], wait)[0]:
                packet = os.read(port, 2048)
                source, target = self._ports.index(port), packet[19] - 1
                if packet[0] >> 4 == 4 and 0 <= target < len(self._ports) and self._passes(source, target):
                    on_the_way.append((time.monotonic() + self.delay, self._ports[target], packet))
            while on_the_way and on_the_way[0][0] <= time.monotonic():
                os.write(*on_the_way.popleft()[1:])

    def _passes(self, source, target):
        same_side = (self._hosts[source] in self.cut_off) == (self._hosts[target] in self.cut_off)
        return same_side and self._rng.random() >= self.loss
