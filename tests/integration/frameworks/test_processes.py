"""Two peers, two ranks, and the examples, as real processes."""

import json
import os
import signal
import sys

import pytest
from safetensors.torch import load_file

from support import LOOPBACK, METHODS, ROOT, wait_until
from support.styles import Regression, checkpoints
from swarmpulse.swarm.network.ports import listening_addresses
from swarmpulse.swarm.protocol.addresses import port_of

TASK = {"target_batch_size": 128, "timing": {"matchmaking_time": 1, "averaging_timeout": 5}}
SLOW = pytest.mark.slow
SCRIPT = ROOT / "tests/support/styles.py"
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}


def torchrun():
    port = port_of(listening_addresses([LOOPBACK], [])[0])
    return ["-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1", f"--master_port={port}"]


def start(machine, folder, ranks=1, **options):
    launcher = torchrun() if ranks == 2 else []
    return machine.python(*launcher, SCRIPT, json.dumps(options | {"folder": folder}), **ON_LOOPBACK)


def results(machine, folder):
    return [json.loads(path.read_text()) for path in sorted(machine.folder.glob(f"{folder}-*.json"))]


@pytest.mark.parametrize("style", ["plain", *(pytest.param(each, marks=SLOW) for each in ("trainer", "lightning"))])
@pytest.mark.parametrize("method", METHODS)
def test_a_peer_of_two_ranks_and_a_peer_of_one_end_with_equal_weights(machine, coordinate, style, method):
    coordinator = coordinate(task=TASK, model=Regression(frozen=1.0) if method == "sparse" else None)
    options = {"style": style, "join": {"initial_peers": coordinator.addresses}, "averaging": True}
    options["frozen"] = 2.0 if method == "sparse" else None  # every rank must get the coordinator's
    peers = [start(machine, "pair", ranks=2, **options), start(machine, "single", **options)]

    def steps():
        assert all(peer.popen.poll() is None for peer in peers)
        return [peer.step for peer in coordinator.status().peers if peer.samples_total]

    wait_until(lambda: len(steps()) == 2)
    together_from = max(steps())
    wait_until(lambda: min(steps()) >= together_from + 2)
    coordinator.stop()
    assert [peer.wait() for peer in peers] == [0, 0]
    assert coordinator.wait(60)
    everyone = results(machine, "pair") + results(machine, "single")
    assert len(everyone) == 3
    assert len({each["weights"] for each in everyone}) == 1
    assert {each["step"] for each in everyone} == {coordinator._context.database.orders().stop.at_step}
    status = coordinator.status()
    assert (len(status.peers), status.samples_total) == (2, 8 * sum(each["batches"] for each in everyone))
    assert [len(checkpoints(machine.folder / folder)) for folder in ("pair", "single")] == [1, 1]


@pytest.mark.parametrize(
    ("style", "fault", "code", "saved"),
    [("plain", "nan", 4, 0), ("trainer", signal.SIGUSR1, 124, 1), ("lightning", signal.SIGTERM, 143, 1)],
)
@pytest.mark.slow
def test_all_ranks_stop_for_what_rank_1_alone_saw_and_a_wrapper_can_tell_why(
    machine, coordinate, style, fault, code, saved
):
    scontrol = machine.folder / "scontrol"
    scontrol.write_text('#!/bin/sh\necho "scontrol $*"\n')
    scontrol.chmod(0o755)
    options = {"style": style, "folder": "pair", "fault": fault, "join": {"initial_peers": coordinate().addresses}}
    job = machine.start(
        *("bash", ROOT / "examples/requeue.sbatch", sys.executable, *torchrun(), SCRIPT, json.dumps(options)),
        **ON_LOOPBACK | {"PATH": f"{machine.folder}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"},
    )
    assert job.wait() == code
    assert [(each["batches"], each["code"]) for each in results(machine, "pair")] == [(5, code)] * 2
    assert len(checkpoints(machine.folder / "pair")) == saved
    assert ("scontrol requeue 7" in job.out) == (code == 124)


@pytest.mark.slow
def test_ranks_stop_together_at_a_time_limit_without_a_swarm(machine):
    start(machine, "pair", ranks=2, style="plain", limit="1s").wait()
    assert [(each["batches"], each["code"]) for each in results(machine, "pair")] == [(1, 124)] * 2


@pytest.mark.slow
def test_ranks_that_lightning_launches_itself_are_one_peer(machine, coordinate):
    coordinator = coordinate(max_steps=5)
    assert (
        start(machine, "pair", style="lightning", devices=2, join={"initial_peers": coordinator.addresses}).wait() == 0
    )
    assert coordinator.wait(60)
    first, second = results(machine, "pair")
    assert first == second
    assert [peer.samples_total for peer in coordinator.status().peers] == [2 * 8 * first["batches"]]


def test_a_failed_join_fails_every_rank(machine, coordinate):
    coordinator = coordinate()
    coordinator.close()
    job = start(
        machine, "pair", ranks=2, style="plain", join={"initial_peers": coordinator.addresses, "join_timeout": 1}
    )
    assert job.wait() != 0
    # The two ranks' tracebacks can interleave, but each of these is written whole.
    assert job.err.count("JoinError") >= 2 and job.err.count("Could not join. /ip4/127.0.0.1") == 2


@pytest.mark.parametrize(
    ("example", "saved"), [("transformers_trainer", "output/checkpoint-*"), ("lightning_module", "swarmpulse.ckpt")]
)
@pytest.mark.slow
def test_the_examples(machine, example, saved):
    script = [ROOT / f"examples/{example}.py", "--host_maddrs", LOOPBACK]
    coordinator = machine.python(*script, "--coordinate", "--max_steps", 12)
    assert machine.python(*script, "--initial_peers", coordinator.address).wait() == 0
    assert coordinator.wait() == 0
    assert (machine.status()["step"], len(list(machine.folder.glob(saved)))) == (12, 1)


@pytest.mark.slow
def test_lightning_tasks_under_srun_are_one_peer(machine, coordinate):
    coordinator = coordinate(max_steps=5)
    options = {"style": "lightning", "folder": "pair", "devices": 2, "join": {"initial_peers": coordinator.addresses}}
    job = ON_LOOPBACK | {"MASTER_PORT": torchrun()[-1].split("=")[1], "SLURM_JOB_NAME": "job", "SLURM_NODEID": "0"}
    job |= {"SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "2"}
    tasks = [machine.python(SCRIPT, json.dumps(options), **job, SLURM_PROCID=n, SLURM_LOCALID=n) for n in "01"]
    assert [task.wait() for task in tasks] == [0, 0]
    assert coordinator.wait(60)
    assert coordinator.status().samples_total == 8 * sum(each["batches"] for each in results(machine, "pair"))


@pytest.mark.slow
def test_when_one_rank_must_rest_all_do_and_they_still_obey(machine, coordinate):
    coordinator = coordinate()
    join = {"initial_peers": coordinator.addresses, "train_on_battery": False}
    job = start(machine, "pair", ranks=2, style="plain", join=join, fault="battery")
    wait_until(lambda: [peer.pause_reason for peer in coordinator.status().peers] == ["on battery"])
    coordinator.stop()
    assert job.wait() == 0
    assert [each["batches"] for each in results(machine, "pair")] == [1, 1]


@pytest.mark.slow
def test_the_image_classifier_learns_and_its_accuracy_is_seen(machine):
    script = [ROOT / "examples/image_classifier.py", "--host_maddrs", LOOPBACK]
    coordinator = machine.python(*script, "--coordinate", "--max_steps", 120)
    peer = machine.python(*script, "--initial_peers", coordinator.address)
    assert (peer.wait(), coordinator.wait()) == (0, 0)
    assert machine.status()["user_metrics"]["accuracy"] > 0.8 and (machine.folder / "classifier.pt").exists()


@pytest.mark.slow
def test_the_trl_example_trains_its_adapters(machine):
    script = [ROOT / "examples/trl_lora.py", "--host_maddrs", LOOPBACK]
    coordinator = machine.python(*script, "--coordinate", "--max_steps", 2)
    peer = machine.python(*script, "--initial_peers", coordinator.address)
    assert (peer.wait(300), coordinator.wait()) == (0, 0)
    (saved,) = machine.folder.glob("output/checkpoint-*/adapter_model.safetensors")
    moved = [each.count_nonzero() > 0 for name, each in load_file(saved).items() if "lora_B" in name]
    assert sum(moved) > len(moved) / 2 and machine.status()["step"] == 2


@pytest.mark.slow
def test_the_peer_command_refuses_torchrun(machine, coordinate):
    job = machine.python(
        *torchrun(), "-m", "swarmpulse", "peer", "--initial_peers", *coordinate().addresses, **ON_LOOPBACK
    )
    assert job.wait() != 0 and "does not run under torchrun. Start it once for each GPU" in job.err
    assert "AttributeError" not in job.err


# Rank 1's gloo threads get their turn only after its main thread, which then keeps the GIL until it exits.
LATE_THREADS = """
import os, sys, time, pathlib
from swarmpulse.peers.loop.ranks import Ranks
ranks = Ranks()
core = {min(os.sched_getaffinity(0))}
os.sched_setaffinity(0, core)
workers, until = [], time.monotonic() + 60
while len(workers) < 2:  # each names itself once it runs
    assert time.monotonic() < until
    time.sleep(0.01)
    threads = pathlib.Path("/proc/self/task").glob("*/comm")
    workers = [int(each.parent.name) for each in threads if "runloop" in each.read_text()]
for thread in workers if ranks.rank else ():
    os.sched_setaffinity(thread, core)
    os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
sys.setswitchinterval(10)
assert ranks.add_up([1]) == [2]
until = time.monotonic() + 0.5
while time.monotonic() < until:
    pass
"""


@pytest.mark.slow
def test_a_rank_that_exits_right_after_agreeing_does_not_abort(machine):
    job = machine.python(*torchrun(), "--no-python", sys.executable, "-c", LATE_THREADS, **ON_LOOPBACK)
    assert job.wait() == 0
