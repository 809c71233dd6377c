"""Puts the simulation in the place of everything outside the product: clocks, threads, chance, links and disks."""

import errno
import importlib
import os
import pkgutil
import queue
import random
import sqlite3
import sys
import tempfile
import threading
import time
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import base58
import pytest
import torch

import swarmpulse
from support import ROOT
from support.simulation import network as links
from support.simulation import stdlib
from support.simulation.scheduler import World
from swarmpulse.peers.coordinator import task_services
from swarmpulse.peers.coordinator.store import database
from swarmpulse.peers.loop import causes, resting, sensors, vitals
from swarmpulse.peers.peer import connect
from swarmpulse.swarm.dht import agent, node, seeds
from swarmpulse.swarm.network import ports
from swarmpulse.swarm.network.preflight import Reachability
from swarmpulse.swarm.protocol.addresses import port_of
from swarmpulse.swarm.rounds.coordinator.service import RoundService
from swarmpulse.swarm.runtime.errors import ConfigError, SwarmpulseError, gist
from swarmpulse.swarm.runtime.state_folder import StateFolder

_NEVER_SIMULATED = ("allreduce.peer", "dashboard.", "frameworks.", "sinks.", "__main__")
_FLUSH_TIME = 0.002
_REVIEW_SPACING = 2e-5  # seconds for each peer
_MODEL_PROCESS_TIME = 0.05


@cache
def import_the_product():
    """A module that is imported during a simulation would keep the real clock."""
    for module in pkgutil.walk_packages(swarmpulse.__path__, "swarmpulse."):
        if not any(each in module.name for each in _NEVER_SIMULATED):
            importlib.import_module(module.name)


@contextmanager
def simulated(folder, seed=0, slack=0.0):
    """In the block, this thread is one of the `World` that it yields, whose `network` has been added."""
    import_the_product()
    threads = torch.get_num_threads()
    with pytest.MonkeyPatch.context() as patch, closing(World(seed, slack)) as world:
        world.network = links.Network(world)
        for replace in _replace_stdlib, _replace_network, _replace_disk, _replace_hardware:
            replace(patch, world, folder)
        torch.set_num_threads(1)
        yield world
    torch.set_num_threads(threads)
    if world.errors:
        raise world.errors[0]


def _replace_stdlib(patch, world, folder):
    """Only in our modules and the DHT's, since other libraries' locks would outlive the simulation."""
    clock = stdlib.simulated_time(world)
    stand_ins = [
        (time, clock),
        (time.time, clock.time),
        (threading, stdlib.simulated_threading(world)),
        (queue, stdlib.simulated_queue(world)),
        (random, stdlib.simulated_random(world)),
    ]
    by_id = {id(real): stand_in for real, stand_in in stand_ins}
    for name, module in list(sys.modules.items()):
        is_a_test = str(getattr(module, "__dict__", {}).get("__file__")).startswith(f"{ROOT}/tests/")
        is_ours = name.startswith(("swarmpulse.", "hivemind.dht.", "hivemind.utils.timed_storage"))
        if is_ours or (is_a_test and name not in (__name__, stdlib.__name__)):
            for attribute, value in list(vars(module).items()):
                if id(value) in by_id:
                    patch.setattr(module, attribute, by_id[id(value)])
    entropy = random.Random(world.rng.getrandbits(64))
    patch.setattr(os, "urandom", entropy.randbytes)
    patch.setattr(random, "_urandom", entropy.randbytes)
    random.seed(world.rng.getrandbits(64))
    torch.manual_seed(world.rng.getrandbits(63))
    patch.setattr(resting, "_time_rested", 0.0)
    patch.setattr(causes, "_in_this_process", _SetOfEachProcess(world))


class _SetOfEachProcess:
    def __init__(self, world):
        self._world = world

    def __getattr__(self, name):
        return getattr(self._world.process.local.setdefault("causes", set()), name)


def _replace_network(patch, world, folder):
    def start(placing, socket_folder, traffic):
        process = world.process.local["node"] = links.DhtProcess(world.network, placing)
        return process

    def try_binding(address):
        if (daemon := world.network.by_port.get(port_of(address))) and daemon.process.alive:
            raise ConfigError(f"Port {port_of(address)} is already in use on this machine.")
        return address

    for name in "b58encode", "b58decode":  # hivemind converts peer IDs at every call
        patch.setattr(base58, name, cache(getattr(base58, name)))
    patch.setattr(node, "DhtProcess", SimpleNamespace(start=start))
    patch.setattr(node, "make_socket_folder", lambda: Path(tempfile.mkdtemp(prefix=".sockets-", dir=folder)))
    patch.setattr(agent, "serve", links.serve)
    patch.setattr(seeds, "_knock", world.network.knock)
    patch.setattr(ports, "_try_binding", try_binding)
    patch.setattr(
        connect, "check_reachability", lambda *_: Reachability(world.process.machine.public, "/ip4/127.0.0.1/tcp/1")
    )


def _replace_disk(patch, world, folder):
    """Files are real. Flushing one takes time, so that other threads, and crashes, can come between two writes."""

    def require_room():
        if world.process.machine.disk_full:
            raise OSError(errno.ENOSPC, "No space left on device")

    def flush(descriptor):
        require_room()
        world.process.dies_at_flush -= 1
        if world.process.dies_at_flush <= 0:
            world.process.kill()
        world.pass_time(_FLUSH_TIME)

    def claim(folder, patience):
        world.process.held.callback(folder.close)
        return real_claim(folder, patience)

    def connect_database(*arguments, **options):
        connection = world.process.held.enter_context(closing(sqlite3.connect(*arguments, **options)))
        connection.execute("PRAGMA synchronous = OFF")
        return connection

    write_bytes, real_claim = Path.write_bytes, StateFolder._claim
    patch.setattr(os, "fsync", flush)
    patch.setattr(Path, "write_bytes", lambda path, content: require_room() or write_bytes(path, content))
    patch.setattr(StateFolder, "_claim", claim)
    patch.setattr(database, "sqlite3", SimpleNamespace(**vars(sqlite3) | {"connect": connect_database}))


def _replace_hardware(patch, world, folder):
    def backward(*arguments, **options):
        real_backward(*arguments, **options)
        world.pass_time(world.process.machine.batch_time)

    class ModelProcess:
        def __init__(self, module, arguments):
            self._start = lambda: importlib.import_module(module)._start(*arguments())
            self._answer = None

        def ask(self, *request):
            world.pass_time(_MODEL_PROCESS_TIME)
            try:
                self._answer = self._answer or self._start()
                return self._answer(*request)
            except Exception as error:
                self.end()
                raise SwarmpulseError(gist(error)) from None

        def end(self):
            self._answer = None

        close = end

    def review(service):
        """The service spaces its reviews by the time that they take, and here none passes."""
        real_review(service)
        service._review_at += _REVIEW_SPACING * len(service._planner._peers)

    real_backward, real_review = torch.autograd.backward, RoundService._review
    patch.setattr(RoundService, "_review", review)
    patch.setattr(torch.autograd, "backward", backward)
    patch.setattr(task_services, "ModelProcess", ModelProcess)
    patch.setattr(vitals.Vitals, "memory", lambda _: 2**30)
    patch.setattr(sensors, "hottest_gpu", lambda devices: None)
    patch.setattr(sensors, "on_battery", lambda: False)
