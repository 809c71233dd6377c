"""Real processes for the tests, and the machine that starts them."""

import atexit
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import closing, suppress
from functools import cache
from pathlib import Path

import psutil

from support import FAST_FLAGS, PATIENCE, ROOT, wait_until
from swarmpulse.peers.coordinator.store.run_store import RunStore

SITE = ROOT / "tests/support/site"
_READ_AT_IMPORT = ("HF_", "PYTHON", "OMP_", "LANG", "LC_", "HOME")
_asking = threading.Lock()


def make_temporary():
    return Path(tempfile.mkdtemp(prefix="sp-", dir="/tmp"))  # short, because sockets go there


def _usual_environment(temporary):
    path = os.pathsep.join(filter(None, [str(SITE), os.environ.get("PYTHONPATH")]))
    return os.environ | {"TMPDIR": str(temporary), "OMP_NUM_THREADS": "1", "PYTHONPATH": path}


def _read_at_import(environment):
    return {name: value for name, value in environment.items() if name.startswith(_READ_AT_IMPORT)}


@cache
def _fork_server():
    """It ends with this process. Its TMPDIR is as long as any machine's, so that a child can overwrite it."""
    temporary = make_temporary()
    atexit.register(shutil.rmtree, temporary, ignore_errors=True)
    command = [sys.executable, SITE / "fork_server.py"]
    environment = _AT_START | {"TMPDIR": str(temporary)}
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, text=True)


_AT_START = _usual_environment("")


class Forked:
    """A child of the fork server, with what the tests use of `subprocess.Popen`."""

    def __init__(self, arguments, stem, environment, cwd):
        self.args, self._exit = ["python", *arguments], stem.with_suffix(".exit")
        files = {name: str(stem.with_suffix(f".{name}")) for name in ("out", "err", "exit")}
        request = files | {"arguments": arguments, "environment": environment, "cwd": str(cwd)}
        with _asking:
            print(json.dumps(request), file=_fork_server().stdin, flush=True)
            self.pid = int(_fork_server().stdout.readline())

    def poll(self):
        return int(code) if self._exit.exists() and (code := self._exit.read_text()) else None

    def wait(self, timeout=PATIENCE):
        wait_until(lambda: self.poll() is not None, timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _popen(command, stem, environment, cwd):
    with stem.with_suffix(".out").open("w") as out, stem.with_suffix(".err").open("w") as err:
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=out, stderr=err, env=environment, cwd=cwd)


class Process:
    """A real process whose output goes to files, so that nothing blocks on a pipe."""

    def __init__(self, launch, command, stem, environment, cwd):
        self._out, self._err = stem.with_suffix(".out"), stem.with_suffix(".err")
        self._out.touch()
        self._err.touch()
        self.popen = launch(list(map(str, command)), stem, environment, cwd)

    @property
    def out(self):
        return self._out.read_text()

    @property
    def err(self):
        return self._err.read_text()

    def wait(self, timeout=PATIENCE):
        return self.popen.wait(timeout)

    def wait_for(self, text):
        wait_until(lambda: self.popen.poll() is not None or text in self.out + self.err)
        assert text in self.out + self.err

    @property
    def result(self):
        return json.loads(self.out.splitlines()[-1])

    def join_arguments(self):
        """The join line as it would be pasted, less the command's own name."""
        self.wait_for("swarmpulse peer --initial_peers ")
        (line,) = [line for line in self.out.splitlines() if line.startswith("swarmpulse peer --initial_peers ")]
        return shlex.split(line)[1:]

    @property
    def address(self):
        return self.join_arguments()[2]


class Machine:
    """Starts processes with a temporary folder of their own, which also marks all their descendants."""

    def __init__(self, folder, temporary):
        self.folder, self.temporary, self.processes = folder, temporary, []

    def start(self, *command, **environment):
        """From cold, as a user does."""
        return self._launch(_popen, command, environment)

    def python(self, *arguments, **environment):
        """By the fork server, unless the libraries that it has imported would have read another environment."""
        is_usual = _read_at_import(_usual_environment(self.temporary) | environment) == _read_at_import(_AT_START)
        if is_usual and "TMPDIR" not in environment and (arguments[0] in ("-m", "-c") or str(arguments[0])[0] != "-"):
            return self._launch(Forked, arguments, environment)
        return self.start(sys.executable, *arguments, **environment)

    def swarmpulse(self, *arguments, **environment):
        return self.python("-m", "swarmpulse", *arguments, **environment)

    def loop(self, address, **options):
        return self.python(ROOT / "tests/support/loop.py", json.dumps({"initial_peers": address} | options))

    def coordinator(self, *flags, **environment):
        return self.swarmpulse(
            "coordinator", "--run_id", "run", "--state_dir", "run", *FAST_FLAGS, *flags, **environment
        )

    def store(self):
        """What `status --state_dir` prints, without the cost of a process."""
        with closing(RunStore(self.folder / "run", None)) as store:
            return store.status()

    def ledger(self):
        with closing(RunStore(self.folder / "run", None)) as store:
            return store.database.ledger()

    def run(self, *arguments):
        process = self.swarmpulse(*arguments)
        assert process.wait() == 0, process.err
        return process.out

    def status(self, *arguments):
        return json.loads(self.run("status", "--json", *arguments))

    def _launch(self, launch, command, environment):
        stem = self.folder / f"process-{len(self.processes)}"
        environment = _usual_environment(self.temporary) | environment
        self.processes.append(Process(launch, command, stem, environment, self.folder))
        return self.processes[-1]

    def survivors(self):
        return [
            process
            for process in psutil.process_iter(["environ", "status", "cmdline"])
            if (process.info["environ"] or {}).get("TMPDIR") == str(self.temporary)
            and process.info["status"] != psutil.STATUS_ZOMBIE
        ]

    def litter(self):
        # PyTorch makes an empty cache folder of its own when it builds an optimizer.
        return [path for path in self.temporary.iterdir() if not path.name.startswith("torchinductor")]

    def kill(self):
        for process in self.processes:
            if process.popen.poll() is None:
                children = psutil.Process(process.popen.pid).children(recursive=True)  # such as torchrun's ranks
                for each in [*children, process.popen]:
                    with suppress(psutil.NoSuchProcess):
                        each.kill()
            process.popen.wait()

    def close(self):
        self.kill()
        for number, process in enumerate(self.processes):
            print(f"--- process {number}: {process.popen.args[1:]}\n{process.out[-3000:]}\n{process.err[-6000:]}")
