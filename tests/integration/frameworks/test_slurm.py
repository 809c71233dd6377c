"""examples/requeue.sbatch, with stand-ins for SLURM's own commands."""

import os
import signal
import sys
import time

import pytest

import swarmpulse
from support import LOOPBACK, ROOT, lines_with, wait_until
from swarmpulse.swarm.network.ports import listening_addresses
from swarmpulse.swarm.protocol.addresses import port_of

TRAINING = """
import os, time, swarmpulse
with swarmpulse.TimeoutTerminateCallback(None, exit=False) as clock:
    print("training", flush=True)
    while not clock.should_stop():
        time.sleep(0.02)
    print("saved:", clock.reason, flush=True)
raise SystemExit(clock.exit_code)
"""


@pytest.fixture
def submit(machine):
    def submit(*command, end="N/A", **environment):
        for name, body in ("scontrol", 'echo "scontrol $*"'), ("squeue", f"echo {end}"):
            (machine.folder / name).write_text(f"#!/bin/sh\n{body}\n")
            (machine.folder / name).chmod(0o755)
        environment |= {
            "PATH": f"{machine.folder}:{os.environ['PATH']}",
            "SLURM_JOB_ID": "7",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        return machine.start("bash", ROOT / "examples/requeue.sbatch", *command, **environment)

    return submit


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "sent", "code"), [(1, signal.SIGUSR1, 124), (2, signal.SIGUSR1, 124), (1, signal.SIGTERM, 143)]
)
def test_a_signal_to_the_script_reaches_training(machine, submit, ranks, sent, code):
    (machine.folder / "train.py").write_text(TRAINING)
    port = port_of(listening_addresses([LOOPBACK], [])[0])
    launcher = ["-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1", f"--master_port={port}"]
    job = submit(sys.executable, *launcher * (ranks - 1), "train.py")
    wait_until(lambda: job.out.count("training") == ranks)
    job.popen.send_signal(sent)
    assert job.wait() == code and job.out.count("saved:") == ranks
    assert ("scontrol requeue 7" in job.out) == (code == 124)


@pytest.mark.slow
@pytest.mark.parametrize(("shell", "trap"), [("sh", ""), ("bash", "trap 'echo tidied' EXIT;")])
def test_an_early_warning_waits_behind_a_wrapper_until_training_has_begun(machine, submit, shell, trap):
    (machine.folder / "train.py").write_text(TRAINING)
    job = submit(shell, "-c", f"{trap} echo begun; {sys.executable} train.py; exit $?")
    job.wait_for("begun")
    job.popen.send_signal(signal.SIGUSR1)
    assert job.wait() == 124 and "saved:" in job.out and "scontrol requeue 7" in job.out


def test_a_warning_does_not_kill_a_last_save(machine, submit):
    job = submit("sh", "-c", "echo saving; until [ -e written ]; do sleep 0.1; done; sleep 1.5; echo saved")
    job.wait_for("saving")
    job.popen.send_signal(signal.SIGUSR1)
    (machine.folder / "written").touch()
    assert (job.wait(), job.out) == (0, "saving\nsaved\n")


def test_in_an_array_only_this_task_is_requeued(submit):
    job = submit("sh", "-c", "exit 124", SLURM_ARRAY_JOB_ID="7", SLURM_ARRAY_TASK_ID="3")
    assert (job.wait(), job.out) == (124, "scontrol requeue 7_3\n")


def test_an_old_slurm_is_asked_for_the_end_and_its_silence_is_said(submit, monkeypatch, log):
    end = int(time.time()) + 3600
    known = submit("printenv", "SLURM_JOB_END_TIME", end=time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(end)))
    assert (known.wait(), known.out, known.err) == (0, f"{end}\n", "")
    unknown = submit("printenv", "SLURM_JOB_END_TIME")
    assert (unknown.wait(), unknown.out) == (1, "") and "end time is unknown" in unknown.err
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    with swarmpulse.TimeoutTerminateCallback(None):
        assert lines_with(log, "no time limit applies")
