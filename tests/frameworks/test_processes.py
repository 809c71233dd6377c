"""Two peers, two ranks, and the examples, as real processes."""

import json
import os
import signal
import sys

import pytest
from styles import checkpoints

from support import LOOPBACK, ROOT, wait_until
from swarmpulse.swarm.addresses import port_of
from swarmpulse.swarm.ports import listening_addresses

TASK = {"target_batch_size": 128, "timing": {"matchmaking_time": 1, "averaging_timeout": 5}}
SLOW = pytest.mark.slow
SCRIPT = ROOT / "tests/styles.py"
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
def test_a_peer_of_two_ranks_and_a_peer_of_one_end_with_equal_weights(machine, coordinate, style):
    coordinator = coordinate(task=TASK)
    options = {"style": style, "join": {"initial_peers": coordinator.addresses}, "averaging": True}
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
    assert {each["step"] for each in everyone} == {coordinator._database.orders().stop.at_step}
    status = coordinator.status()
    assert (len(status.peers), status.samples_total) == (2, 8 * sum(each["batches"] for each in everyone))
    assert [len(checkpoints(machine.folder / folder)) for folder in ("pair", "single")] == [1, 1]


@pytest.mark.parametrize(
    ("style", "fault", "code", "saved"),
    [("plain", "nan", 4, 0), ("trainer", signal.SIGUSR1, 124, 1), ("lightning", signal.SIGTERM, 143, 1)],
)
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
def test_the_examples(machine, coordinate, example, saved):
    coordinator = coordinate("my-run", config=ROOT / "examples/run.toml", max_steps=12)
    flags = ["--initial_peers", *coordinator.addresses, "--host_maddrs", LOOPBACK]
    assert machine.python(ROOT / f"examples/{example}.py", *flags).wait() == 0
    assert coordinator.wait(60)
    assert (coordinator.status().step, len(list(machine.folder.glob(saved)))) == (12, 1)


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


def test_when_one_rank_must_rest_all_do_and_they_still_obey(machine, coordinate):
    coordinator = coordinate()
    join = {"initial_peers": coordinator.addresses, "train_on_battery": False}
    job = start(machine, "pair", ranks=2, style="plain", join=join, fault="battery")
    wait_until(lambda: [peer.pause_reason for peer in coordinator.status().peers] == ["on battery"])
    coordinator.stop()
    assert job.wait() == 0
    assert [each["batches"] for each in results(machine, "pair")] == [1, 1]
