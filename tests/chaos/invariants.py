"""What must hold once the faults are over. It ends the run to find out."""

import subprocess
import time

import transformers
from world import Broken

from swarmpulse.peers.training.checkpoint import Checkpoints

LONGEST_CALL = 1.0  # far above what a starved processor explains, and below any of the network's timeouts


def require(condition, problem):
    if not condition:
        raise Broken(problem)


def check_all(world):
    """Returns how long the stop took until both coordinators had every peer's answer."""
    world.await_calm()
    world.wait(lambda: len({len(decisions(host)) for host in world.coordinators}) == 1, "the coordinators do not merge")
    everyone_obeys(world, "resume", {"training", "syncing"})
    everyone_obeys(world, "pause", {"paused"})
    world.wait(lambda: not wrong_totals(world), lambda: wrong_totals(world))
    seconds = everyone_obeys(world, "stop", {"stopping", "left"})
    for host in [*world.peers, *world.coordinators]:
        world.wait(lambda host=host: host.process.popen.poll() is not None, f"{host.name} does not exit")
        require(host.process.wait() == 0, f"{host.name} exited with {host.process.wait()}: {host.process.err[-2000:]}")
    require(not wrong_totals(world), wrong_totals(world))
    for peer in world.peers:
        require("Stopping: the last stop." in peer.process.err, f"{peer.name} did not obey the last decision")
        for witness in peer.witnesses:
            require(witness["longest_call"] < LONGEST_CALL, f"{peer.name} waited for {witness['longest_call']:.1f} s")
            require(not witness["forged"] + witness["went_back"], f"{peer.name} obeyed a forged or superseded decision")
    everything_opens(world)
    nothing_is_left(world)
    return seconds


def decisions(host):
    with host.books() as books:
        return books.database.decisions()


def everyone_obeys(world, order, states):
    with world.owner.books() as books:
        began = time.monotonic()
        getattr(books, order)(f"the last {order}")
        number = books.database.orders().last_number

    def laggards():
        rows = [(host, peer) for host in world.coordinators for peer in host.status().peers]
        return [(host.name, peer) for host, peer in rows if peer.obeyed < number or peer.state not in states]

    world.wait(lambda: not laggards(), lambda: f"not all obeyed the last {order}: {laggards()}")
    return time.monotonic() - began


def wrong_totals(world):
    for host in world.coordinators:
        counted = {peer.id: peer for peer in host.status().peers}
        if strangers := counted.keys() - {peer.id for peer in world.peers}:
            return f"{host.name} counts peers that do not exist: {strangers}"
        for peer in world.peers:
            if not peer.samples() - peer.forgiven <= counted[peer.id].samples_total <= peer.samples():
                return f"{peer.name} did {peer.samples()}, may lose {peer.forgiven}; {host.name}: {counted[peer.id]}"
    return None


def everything_opens(world):
    transformers.logging.disable_progress_bar()
    for host in world.coordinators:
        with host.books() as books:
            require(books.database.query("PRAGMA integrity_check") == [("ok",)], f"{host.name}'s database is damaged")
            spec = books.database.orders().spec
    for peer in world.peers:
        if peer.name.startswith("trainer"):
            require(Checkpoints(peer.disk, spec).load(), f"{peer.name} has no checkpoint")


def nothing_is_left(world):
    world.seed.end()
    for process in world.stranger.family():  # hivemind's own children would outlive it
        process.kill()
    world.wait(lambda: not world.machine.survivors(), lambda: f"left over: {world.machine.survivors()}")
    for host in world.roles:
        ports = subprocess.check_output(["ip", "netns", "exec", host.name, "ss", "-Hltun"], text=True)
        require(not ports, f"{host.name} still listens: {ports}")
