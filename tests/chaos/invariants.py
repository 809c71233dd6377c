"""What must hold once the faults are over. It ends the run to find out."""

import subprocess
import time

import transformers
from world import Broken

from swarmpulse.peers.training.checkpoint import Checkpoints
from swarmpulse.schemas.stored import CHECKPOINT_INFO_FILE, CheckpointInfo
from swarmpulse.swarm.runtime.files import load_stored

LONGEST_CALL = 1.0  # far above what a starved processor explains, and below any of the network's timeouts


def require(condition, problem):
    if not condition:
        raise Broken(problem)


def check_all(world):
    """Returns how long the stop took until both coordinators had every peer's answer."""
    world.await_calm()
    world.wait(lambda: len({len(decisions(host)) for host in world.coordinators}) == 1, "the coordinators do not merge")
    everyone_obeys(world, "resume", {"training", "syncing"})
    if world.method == "sparse" and any(peer.name.startswith("trainer") for peer in world.peers):
        goal = world.owner.status().model_step + 2
        world.wait(lambda: world.owner.status().model_step >= goal, "the run takes no more steps")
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
    if world.method == "sparse":
        one_model(world)
    nothing_is_left(world)
    return seconds


def decisions(host):
    with host.store() as store:
        return store.database.decisions()


def everyone_obeys(world, order, states):
    began = time.monotonic()
    number = world.owner.order(order, reason=f"the last {order}").number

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
        with host.store() as store:
            require(store.database.query("PRAGMA integrity_check") == [("ok",)], f"{host.name}'s database is damaged")
            spec = store.database.orders().spec
    for peer in world.peers:
        if peer.name.startswith("trainer"):
            require(Checkpoints(peer.disk, spec).load(), f"{peer.name} has no checkpoint")


def one_model(world):
    """No coordinator's step has fallen, even when a split healed, and all end with the same weights."""
    for host in world.coordinators:
        require(not any(witness["step_fell"] for witness in host.witnesses), f"the step of {host.name} fell")
    folders = [host.disk / "checkpoints/final" for host in world.coordinators]
    folders += [folder for peer in world.peers for folder in peer.disk.glob("checkpoints/*/latest")]
    infos = {folder: load_stored(folder / CHECKPOINT_INFO_FILE, CheckpointInfo) for folder in folders}
    require(len({(info.step, info.fingerprint) for info in infos.values()}) == 1, f"the weights differ: {infos}")
    steps = [witness["step"] for host in world.coordinators for witness in host.witnesses]
    require(infos[folders[0]].step == max(steps), f"the run ended below a step that was published: {steps}")


def nothing_is_left(world):
    world.seed.end()
    for process in world.stranger.family():  # hivemind's own children would outlive it
        process.kill()
    world.wait(lambda: not world.machine.survivors(), lambda: f"left over: {world.machine.survivors()}")
    # A dying process loses the environment by which we know it before the kernel closes its ports.
    world.wait(lambda: not open_ports(world), lambda: f"still listening: {open_ports(world)}")


def open_ports(world):
    command = ["ip", "netns", "exec"]
    ports = {host.name: subprocess.check_output([*command, host.name, "ss", "-Hltun"]) for host in world.roles}
    return {name: listed for name, listed in ports.items() if listed}
