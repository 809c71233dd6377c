"""What a volunteer sees on a terminal, and what they can do to their own peer."""

import os
import pty
import re
import shlex
import signal
import sys
import termios
import threading
from contextlib import suppress

import psutil
import pytest

from support import LOOPBACK, ROOT, wait_until
from support.sparse import accepted, row_of
from swarmpulse.schemas.text import visible

SPARSE = {"sync": {"method": "sparse"}, "target_batch_size": 16, "sequence_length": 16}
# The command becomes the foreground of the terminal, as it does in a shell.
IN_TERMINAL = "import os, sys; os.login_tty(os.open(sys.argv[1], os.O_RDWR)); os.execvp(sys.argv[2], sys.argv[2:])"
SWARMPULSE = [sys.executable, "-m", "swarmpulse"]


class Terminal:
    def __init__(self, machine, stack, *arguments):
        self.keyboard, self.far_end = pty.openpty()
        termios.tcsetwinsize(self.far_end, (30, 120))
        self.raw = b""
        stack.callback(os.close, self.keyboard)
        stack.callback(os.close, self.far_end)
        stack.callback(lambda: print(self.text[-3000:]))
        threading.Thread(target=self._read, args=[os.dup(self.keyboard)], daemon=True).start()
        command = [os.ttyname(self.far_end), *arguments]
        self.process = machine.python("-c", IN_TERMINAL, *command, TERM="xterm", HISTFILE="/dev/null")

    def _read(self, descriptor):
        """Its descriptor is its own: it may outlast the test, and the next one's terminal gets the same number."""
        with open(descriptor, "rb", buffering=0) as screen, suppress(OSError):
            while part := screen.read(4096):
                self.raw += part

    @property
    def text(self):
        return visible(self.raw.decode(errors="replace"))

    @property
    def echoes(self):
        return bool(termios.tcgetattr(self.far_end)[3] & termios.ECHO)

    def shows(self, pattern):
        return wait_until(lambda: re.search(pattern, self.text))


def peer_flags(coordinator):
    return ["peer", "--initial_peers", *coordinator.addresses, "--host_maddrs", LOOPBACK, "--train_on_battery"]


def states(coordinator):
    return [(peer.state, peer.pause_reason) for peer in coordinator.status().peers]


@pytest.mark.parametrize("interrupts", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_the_panel_says_what_goes_on_a_key_pauses_and_the_terminal_is_given_back(
    machine, stack, coordinate, interrupts
):
    coordinator = coordinate(task=SPARSE, max_steps=10**6)
    terminal = Terminal(machine, stack, *SWARMPULSE, *peer_flags(coordinator))
    for row in [
        r"Now +Loading PyTorch",
        r"Now +Training, [\d,.]+ samples a second, computing \d+%",
        r"The run +1 active, step \d+, loss [\d.]+, 0% done",
        r"You +[\d,]+ samples in the model \(100.0%\), rank 1 of 1",
        r"Machine +cpu, [\d.]+.B of memory",
        r"Traffic +[\d.]+.B up \([\d.]+ Mbit/s\)",
        r"P pauses",
    ]:
        terminal.shows(row)
    assert "The run:" not in terminal.text and not terminal.echoes
    assert re.search(r"swarmpulse peer --initial_peers \S+/p2p/\w{52}/key/\w{32}\r", terminal.text)
    os.write(terminal.keyboard, b"p")
    terminal.shows("Now +Paused: paused by its volunteer")
    wait_until(lambda: states(coordinator) == [("paused", "paused by its volunteer")])
    os.write(terminal.keyboard, b"p")
    wait_until(lambda: states(coordinator) == [("training", None)])
    coordinator.ban(coordinator.status().peers[0].id)
    terminal.shows("You +banned by the organiser")

    if interrupts == 2:  # so that the goodbye takes long enough to be interrupted
        for child in psutil.Process(terminal.process.popen.pid).children():
            child.suspend()
            stack.callback(lambda child=child: child.is_running() and child.resume())
    os.write(terminal.keyboard, b"\x03")
    terminal.shows("Stopping: interrupted by Ctrl-C")
    if interrupts == 2:
        terminal.process.popen.send_signal(signal.SIGINT)
    assert terminal.process.wait() == 130 and terminal.echoes
    if interrupts == 1:
        terminal.shows(r"Saved step (.|\n)*Receipt: ")


@pytest.mark.slow
def test_without_a_terminal_it_prints_plain_lines_and_keeps_to_its_threads(machine, coordinate):
    coordinator = coordinate(task=SPARSE, max_steps=3)
    command = "import sys, swarmpulse.peers.cli.main as cli; cli.main(); import torch; print(torch.get_num_threads())"
    peer = machine.python("-c", command, *peer_flags(coordinator), "--threads", 1, OMP_NUM_THREADS="2")
    assert peer.wait() == 0 and peer.result == 1 and "\x1b" not in peer.out + peer.err
    stages = ["Loading PyTorch", "Looking for the run", "Loading transformers", "Loading the model", "Catching up"]
    assert re.search("(.|\n)*".join(stages), peer.err)


@pytest.mark.slow
def test_a_command_pauses_ones_own_peer_and_nobody_waits_for_it(machine, sparse_run, trainee, tmp_path):
    coordinator = sparse_run()
    mine, other = trainee(coordinator), trainee(coordinator, state_dir=tmp_path / "other")
    wait_until(lambda: accepted(coordinator, mine))
    assert "pauses after its present batch" in machine.run("pause")
    wait_until(lambda: row_of(coordinator, mine).state == "paused")
    paused_at, step = row_of(coordinator, mine).last_report_at, other.step
    wait_until(lambda: row_of(coordinator, mine).last_report_at > paused_at + 2 and other.step > step + 3)
    assert (row_of(coordinator, mine).state, coordinator.status().state) == ("paused", "running")
    assert "was not paused by you" in machine.run("resume", "--state_dir", "other")
    before = accepted(coordinator, mine)
    assert "goes on" in machine.run("resume", "--mine")
    wait_until(lambda: accepted(coordinator, mine) > before)

    machine.run("pause", "--mine")
    coordinator.stop()
    assert mine.wait() == "stopped by the organiser" and not list(mine.peer.state_dir.glob("peer.*"))
    nobody = machine.swarmpulse("pause", "--mine")
    assert nobody.wait() == 2 and "No peer of yours is running" in nobody.err


@pytest.mark.slow
def test_the_user_units_command_joins_saves_on_sigterm_and_counts_as_a_success(machine, coordinate):
    unit = dict(
        re.findall(r"^(\w+)=(.*)$", (ROOT / "examples/systemd/swarmpulse-peer.service").read_text(), re.MULTILINE)
    )
    coordinator = coordinate(task=SPARSE)
    (machine.folder / ".config/swarmpulse").mkdir(parents=True)
    (machine.folder / ".config/swarmpulse/peers").write_text(coordinator.join_line)
    _, *words = unit["ExecStart"].replace("%h", str(machine.folder)).split()
    peer = machine.swarmpulse(*words, "--host_maddrs", LOOPBACK, "--train_on_battery")
    wait_until(lambda: coordinator.status().step)
    peer.popen.terminate()
    assert str(peer.wait()) in unit["SuccessExitStatus"].split() and "Saved step" in peer.err


@pytest.mark.slow
def test_in_the_background_it_leaves_the_shells_lines_alone(machine, stack, coordinate):
    coordinator = coordinate(task=SPARSE, max_steps=10**6)
    terminal = Terminal(machine, stack, "bash", "--norc", "-i")
    os.write(terminal.keyboard, shlex.join([*SWARMPULSE, *peer_flags(coordinator)]).encode() + b"\n")
    terminal.shows("Now +Training")
    os.write(terminal.keyboard, b"\x1a")
    terminal.shows("Stopped")
    os.write(terminal.keyboard, b"bg\n")
    terminal.shows("INFO +The run: 1 active")
    os.write(terminal.keyboard, b"echo MY$?OUTPUT\n")
    terminal.shows("MY0OUTPUT")
    coordinator.stop()
    terminal.shows("Receipt: ")
    assert b"\x1b[1A" not in terminal.raw.split(b"MY0OUTPUT")[1]


@pytest.mark.slow
def test_in_a_session_of_its_own_it_leaves_the_shells_keys_alone(machine, stack, coordinate):
    coordinator = coordinate(task=SPARSE, max_steps=10**6)
    terminal = Terminal(machine, stack, "setsid", "--fork", "--wait", *SWARMPULSE, *peer_flags(coordinator))
    terminal.shows("INFO +The run: 1 active")
    assert terminal.echoes and "P pauses" not in terminal.text
    coordinator.stop()
    assert terminal.process.wait() == 0
