"""What sparse rounds of distilgpt2 cost a coordinator with many updates, and a peer in memory.

python benchmarks/sparse_costs.py [--updates 100] [--tiny]
"""

import argparse
import contextlib
import io
import json
import os
import secrets
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from typing import Any

import torch
from loguru import logger
from measuring import LOOPBACK, RUN, anonymous_bytes, check, elsewhere, family, wait_until

import swarmpulse
from swarmpulse.peers.training.models.blueprint import Blueprint
from swarmpulse.schemas.chain import PART_SIZE
from swarmpulse.schemas.rounds import RoundPoll, UploadPart
from swarmpulse.schemas.task import Task
from swarmpulse.swarm.dht.node import Node
from swarmpulse.swarm.dht.process import Network
from swarmpulse.swarm.network.connect import enter
from swarmpulse.swarm.protocol.identity import Identity
from swarmpulse.swarm.rounds.calls import poll_round, upload_part
from swarmpulse.swarm.rounds.chain.tensors import Named
from swarmpulse.swarm.rounds.codecs import update_codec
from swarmpulse.swarm.rounds.codecs.codec import take_message
from swarmpulse.swarm.rounds.updates import Update, pack_update

NODES = 4
SAMPLES = 100  # a step


def memory_of(pid: int) -> int:
    return sum(map(anonymous_bytes, family(pid)))


@contextlib.contextmanager
def coordinator(task: dict[str, Any]) -> Iterator[swarmpulse.Coordinator]:
    options = {"host_maddrs": LOOPBACK, "dashboard": "off", "public": True, "task": task}
    options["check_share"] = 0  # the updates are made up
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(io.StringIO()),
        swarmpulse.coordinate(RUN, state_dir=folder, **options) as running,
    ):
        running.pid = os.getpid()
        yield running


def peer_memory(addresses: list[str]) -> float:
    """The bytes for each parameter, above a peer that has joined and imported its libraries."""
    with (
        tempfile.TemporaryDirectory() as folder,
        swarmpulse.join(addresses, state_dir=folder, client_mode=True) as peer,
    ):
        task = peer.spec.task
        blueprint = Blueprint(task)
        idle = memory_of(os.getpid())
        model = blueprint.base()
        optimizer = peer.optimizer(model, batch_size_per_step=SAMPLES)
        tokens = torch.zeros(1, 2, dtype=torch.long)  # so that activations weigh nothing
        most = 0
        for _ in range(5):
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            most = max(most, memory_of(os.getpid()))
            optimizer.zero_grad()
        check(optimizer.local_epoch >= 3, "the peer took no steps")
    return (most - idle) / sum(each.numel() for each in model.parameters())


def send(node: Node, contact: str, raw: bytes) -> None:
    name, offset = secrets.token_hex(8), 0
    for _ in range(10_000):
        part = UploadPart(upload=name, size=len(raw), offset=offset)
        answer = upload_part(node, contact, part, raw[offset : offset + PART_SIZE], 60)
        check(answer is not None and answer.verdict in (None, "accepted"), f"an update got the answer {answer}")
        if answer.verdict:
            return
        offset = answer.received


def step_cost(nodes: list[Node], contact: str, pid: int, size: int, updates: int) -> dict[str, float]:
    """The updates come from identities of their own, over a few nodes on this same machine."""
    state = poll_round(nodes[0], contact, RoundPoll())
    noise = torch.randn(size)
    codec = update_codec([Named([], noise).describe()])
    sums = (take_message(codec, noise.roll(updates + shift * 7919)) for shift in range(updates))
    samples = -(-SAMPLES // updates)
    packed = [
        pack_update(Update(state.head.digest, samples, each, torch.zeros(0)), Identity(), state.session)
        for each in sums
    ]
    processes, memory = family(pid), [memory_of(pid)]

    def cpu_time() -> float:
        return sum(sum(each.cpu_times()[:2]) for each in processes)

    def has_closed() -> bool:
        memory.append(memory_of(pid))
        time.sleep(0.2)
        return poll_round(nodes[0], contact, RoundPoll()).head.step > state.head.step

    began, cpu_before = time.monotonic(), cpu_time()
    with ThreadPoolExecutor(NODES) as pool:
        sent = pool.map(lambda n: [send(nodes[n], contact, raw) for raw in packed[n::NODES]], range(NODES))
        wait_until(has_closed, 300, "the step did not close")
        list(sent)
    return {"seconds": time.monotonic() - began, "cpu_seconds": cpu_time() - cpu_before, "peak_gb": max(memory) / 1e9}


def measure(updates: int, tiny: bool) -> dict[str, Any]:
    task = {"sync": {"method": "sparse"}, "target_batch_size": SAMPLES}
    task |= {} if tiny else {"model": {"name": "distilbert/distilgpt2"}}
    with elsewhere(coordinator, task) as remote, ExitStack() as stack:
        addresses, contact, pid = (remote("__getattribute__", name) for name in ("addresses", "id", "pid"))
        nodes = [stack.enter_context(closing(Node(Network(host_maddrs=[])))) for _ in range(NODES)]
        for node in nodes:
            enter(node, addresses, timeout=60)
        size = Blueprint(Task.model_validate(task)).parameters
        costs = {count: step_cost(nodes, contact, pid, size, count) for count in (4, updates)}
        return {"peer_bytes_a_parameter": peer_memory(addresses), "coordinator_by_updates": costs}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--updates", type=int, default=100, choices=[10, 20, 50, 100])
    parser.add_argument("--tiny", action="store_true", help="only check that it works; the figures mean nothing")
    args = parser.parse_args()
    logger.remove()
    print(json.dumps(measure(args.updates, args.tiny)))
