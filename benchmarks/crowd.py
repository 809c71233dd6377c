"""Real replicas, and many peers multiplexed over a few more nodes. Each peer has its own key, meter and publisher."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

from measuring import LOOPBACK, RUN, check, cpu_cost, loopback_bytes
from nacl.signing import VerifyKey

from swarmpulse.peers.loop.batches import Batch
from swarmpulse.peers.loop.tally import Tally
from swarmpulse.peers.peer.reporter import Reporter
from swarmpulse.schemas.report import Report
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.swarm.dht.node import Node
from swarmpulse.swarm.dht.process import Network
from swarmpulse.swarm.network.connect import enter
from swarmpulse.swarm.network.publisher import Publisher, sign_report
from swarmpulse.swarm.protocol.identity import Identity

REPLICAS, WRITERS = 8, 2


class Member:
    def __init__(self, node: Node, spec: RunSpec, number: int) -> None:
        self.identity, self.tally, self._spec = Identity(), Tally(), spec
        self._reporter = Reporter(self.tally, f"volunteer-{number}")
        self._reporter.device, self._reporter.started_at = "NVIDIA GeForce RTX 3080", time.time()
        self.publisher = Publisher(node, self.identity, RUN, self.compose, stock_too=False)

    def compose(self, periodic: bool) -> Report:
        return self._reporter.compose("training", self._spec, None, periodic, time.time())

    def train_and_report(self, step: int) -> bool:
        for age in 1, 0:
            samples = random.randint(8, 64)
            self.tally.add(
                Batch.capture(step - age, random.gauss(3, 0.1), samples, 512 * samples, time.monotonic() - age)
            )
        return any(self.publisher.publish(periodic=True) for _ in range(3))


class Crowd(ExitStack):
    def __init__(self, seeds: list[str], spec: RunSpec) -> None:
        super().__init__()
        self._spec, self._members, self._step = spec, list[Member](), 0
        for _ in range(REPLICAS):
            self._node(seeds, [LOOPBACK])
        self._writers = [self._node(seeds, []) for _ in range(WRITERS)]

    def grow_to(self, size: int) -> None:
        new = range(len(self._members), size)
        self._members += [Member(self._writers[number % WRITERS], self._spec, number) for number in new]

    def report(self) -> int:
        """Every peer trains a little and reports. Returns the true total of samples."""
        self._step += 2
        with ThreadPoolExecutor(16) as pool:
            check(all(pool.map(lambda each: each.train_and_report(self._step), self._members)), "a report was refused")
        return sum(each.tally.state.samples_total for each in self._members)

    def bytes_per_report(self, count: int) -> float:
        before = loopback_bytes()
        for number in range(count):
            self._members[number % len(self._members)].publisher.publish(periodic=True)
        return (loopback_bytes() - before) / count

    def floor(self) -> float:
        """The CPU time of verifying one report of each, and nothing else."""
        signed_record = [sign_report(each.identity, RUN, each.compose(periodic=False)) for each in self._members]
        signed = [(VerifyKey(record.signer), record.raw) for record in signed_record]
        return cpu_cost(lambda: all(key.verify(raw) for key, raw in signed), [])

    def _node(self, seeds: list[str], host_maddrs: list[str]) -> Node:
        node = self.enter_context(closing(Node(Network(host_maddrs=host_maddrs))))
        enter(node, seeds, timeout=60)
        return node
