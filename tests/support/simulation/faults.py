"""What may happen to a host, and what an organiser may order. Each function returns once it is over."""

import time
from contextlib import contextmanager, suppress

from support import flip_a_bit, wait_until
from swarmpulse import ConfigError


@contextmanager
def _changed(thing, **values):
    before = {name: getattr(thing, name) for name in values}
    vars(thing).update(values)
    yield
    vars(thing).update(before)


def crash(swarm, host, seconds):
    host.process.kill()
    time.sleep(seconds)
    host.start()


def crash_while_writing(swarm, host, seconds):
    host.process.dies_at_flush = swarm.rng.randint(1, 12)
    give_up = time.monotonic() + swarm.plan.step_time
    wait_until(lambda: not host.is_running or time.monotonic() > give_up, float("inf"))
    crash(swarm, host, seconds)


def leave(swarm, host, seconds):
    if host.role is not None:
        host.leave()
        swarm.expect(lambda: not host.is_running, f"{host} leaves", 300 + host.machine.batch_time)
        time.sleep(seconds)
        host.start()


def sleep(swarm, host, seconds):
    host.machine.sleep()
    time.sleep(seconds)
    host.machine.wake()


def go_offline(swarm, host, seconds):
    with _changed(host.machine, online=False):
        time.sleep(seconds)


def slow_link(swarm, host, seconds):
    with _changed(host.machine, up=4000, down=8000, latency=0.6):
        time.sleep(seconds)


def partition(swarm, host, seconds):
    """From one coordinator, and from nobody else."""
    pair = frozenset([host.machine, swarm.rng.choice(swarm.coordinators).machine])
    swarm.world.network.cut.add(pair)
    time.sleep(seconds)
    swarm.world.network.cut.discard(pair)


def kill_node(swarm, host, seconds):
    if host.role is not None:
        host.process.local["node"].process.kill()


def fill_disk(swarm, host, seconds):
    with _changed(host.machine, disk_full=True):
        time.sleep(seconds)


def damage(swarm, host, seconds):
    """One bit of a step, a snapshot, a shard, a journal entry or a download."""
    places = ["steps/blobs/[!.]*", "steps/open/[!.]*", "steps/head.json", "downloads/[!.]*", "dealt/[!.]*"]
    files = sorted(path for place in places for path in host.folder.glob(place) if path.stat().st_size)
    if files:
        flip_a_bit(swarm.rng.choice(files))


def jump_clock(swarm, host, seconds):
    with _changed(host.machine, clock_error=swarm.rng.choice([-3600, -40, 40, 3600])):
        time.sleep(seconds)


def pause(swarm, owner):
    owner.pause()


def resume(swarm, owner):
    owner.resume()


def checkpoint(swarm, owner):
    owner.checkpoint()


def tune(swarm, owner):
    owner.tune(target_batch_size=round(swarm.plan.step_samples * swarm.rng.uniform(0.8, 1.2)))


def roll_back(swarm, owner):
    with suppress(ConfigError):  # the run has not got that far
        owner.rollback(max(0, (owner.status().model_step or 0) - swarm.rng.randint(1, 4)))
        swarm.last_rollback = owner._context.spec.rollback.revision


def ban(swarm, owner):
    with suppress(ConfigError):  # it has not reported yet
        owner.ban(swarm.rng.choice(swarm.peers).name)


OF_COORDINATORS = [crash, crash_while_writing, leave, sleep, go_offline, partition, kill_node, fill_disk, damage]
OF_PEERS = [crash, leave, sleep, go_offline, slow_link, partition, kill_node, fill_disk, damage, jump_clock]
ORDERS = [pause, resume, checkpoint, tune, roll_back, ban]
