"""Each fault is a generator: it breaks something, yields what it did, and mends what a person would have to mend."""

import os
import resource
import signal
import subprocess
from contextlib import suppress

import psutil

from swarmpulse.swarm.dht import hivemind
from swarmpulse.swarm.protocol.records import report_keys


def _each(processes, action):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            action(process)


def _restart(*hosts):
    for host in hosts:
        host.start()
    for host in hosts:
        host.await_start()


def kill_role(world, rng, host):
    host.end()
    yield f"SIGKILL {host.name}"
    _restart(host)


def freeze_role(world, rng, host):
    frozen = host.family()[: rng.choice([1, 99])]
    host.witnesses[-1]["freezes"] += 1
    _each(frozen, psutil.Process.suspend)
    yield f"SIGSTOP {host.name}" + " and its children" * (len(frozen) > 1)
    host.witnesses[-1]["freezes"] += 1
    _each(frozen, psutil.Process.resume)


def kill_daemon(world, rng, host):
    _each(host.daemons(), psutil.Process.kill)
    yield f"SIGKILL the daemon of {host.name}"


def freeze_daemon(world, rng, host):
    frozen, for_good = host.daemons(), rng.random() < 0.1
    _each(frozen, psutil.Process.suspend)
    yield f"SIGSTOP the daemon of {host.name}" + " for good" * for_good
    _each([] if for_good else frozen, psutil.Process.resume)


def jump_clock(world, rng, host):
    host.witnesses[-1]["clock"] = offset = rng.choice([-3600, -60, 60, 3600])
    yield f"the clock of {host.name} jumps by {offset} s"
    host.witnesses[-1]["clock"] = 0


def fill_disk(world, rng, host):
    with suppress(OSError), (host.disk / "ballast").open("wb", buffering=0) as ballast:
        for _ in range(1000):
            ballast.write(bytes(2**20))
    yield f"the disk of {host.name} is full"
    (host.disk / "ballast").unlink(missing_ok=True)


def refuse_writes(world, rng, host):
    """A disk with open files cannot be remounted read-only, so it is made immutable, and a limit stops the open ones.

    A trainer holds none open, and the limit would also stop its shared memory, which a read-only disk does not.
    """

    def allow(size, flag):
        subprocess.run(["chattr", "-Rf", flag, host.disk], check=False)  # it skips links, and says so by its exit code
        limited = [] if host.name.startswith("trainer") else host.family()
        _each(limited, lambda process: process.rlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY)))

    allow(0, "+i")
    assert not os.access(host.disk, os.W_OK)
    yield f"the disk of {host.name} is read-only"
    allow(resource.RLIM_INFINITY, "-i")


def restart_bootstrap(world, rng):
    world.seed.end(rng.choice([signal.SIGKILL, signal.SIGTERM]))
    yield "the only bootstrap node restarts"
    _restart(world.seed)


def replicas_leave(world, rng):
    node_id, key = hivemind.dht.DHTID.generate, hivemind.dht.DHTID.from_bytes(rng.choice(report_keys("run")))
    nodes = [host for host in world.roles if host.name != "loop1"]
    nodes.sort(key=lambda host: key.xor_distance(node_id(source=(host.disk / "identity.key").read_bytes())))
    for host in nodes[:3]:
        host.end(signal.SIGTERM)
    yield f"all replicas of a key leave: {', '.join(host.name for host in nodes[:3])}"
    _restart(*nodes[:3])


def partition(world, rng):
    world.wire.cut_off = {host.name for host in rng.sample(world.roles, rng.randint(1, len(world.roles) // 2))}
    yield f"a partition cuts off {', '.join(sorted(world.wire.cut_off))}"
    world.wire.cut_off = set()


def lose_packets(world, rng):
    world.wire.loss = rng.choice([0.05, 0.3])
    yield f"{world.wire.loss:.0%} of packets are lost"
    world.wire.loss = 0.0


def store_junk(world, rng):
    world.stranger.check_alive()
    world.stranger.process.popen.send_signal(signal.SIGUSR1)
    yield "a plain node stores junk, stale, cached, endless and huge records under our keys"


ON_A_HOST = [kill_role, freeze_role, kill_daemon, freeze_daemon, jump_clock, fill_disk, refuse_writes]
ON_THE_NETWORK = [partition, lose_packets, store_junk]
BY_THEMSELVES = [restart_bootstrap, replicas_leave]
