"""The tests' `Machine` in the simulation: commands and scripts run as simulated processes, with their own output."""

import sys
import time
import traceback
from functools import partial
from pathlib import Path

from loguru import logger

from support import PATIENCE, wait_until
from support.processes import Machine
from support.simulation.scheduler import Process
from swarmpulse.peers.cli import main as cli


class _OfEachProcess:
    """In the place of standard output or error."""

    def __init__(self, world, name):
        self._world, self._name, self._usual = world, name, getattr(sys, name)

    def __getattr__(self, attribute):
        return getattr(self._world.process.local.get(self._name, self._usual), attribute)


class Simulated:
    """With what the tests use of `subprocess.Popen`. It can be killed, but takes no other signal."""

    def __init__(self, world, arguments, stem, environment, cwd):
        self.args, self._code = ["python", *arguments], None
        self._process = process = Process(world.process.machine, stem.name)
        for name, suffix in ("stdout", ".out"), ("stderr", ".err"):
            process.local[name] = stem.with_suffix(suffix).open("w", buffering=1)
        world.spawn(process, lambda: self._exit(_run(*arguments)))

    def poll(self):
        return self._code

    def wait(self, timeout=PATIENCE):
        wait_until(lambda: self._code is not None, timeout)
        return self._code

    def kill(self):
        self._exit(-9)

    def _exit(self, code):
        if self._process.alive:
            self._code = code
            self._process.kill()


def _run(first, *arguments):
    try:
        if first == "-m":
            return cli.main(arguments[1:])
        sys.argv = [first, *arguments]  # a script reads it before it first waits
        source = arguments[0] if first == "-c" else Path(first).read_text()
        exec(source.replace("import time\n", ""), {"__name__": "__main__", "__file__": first, "time": time})
    except SystemExit as leaving:
        return leaving.code
    except Exception:
        traceback.print_exc()
        return 1
    return 0


class SimulatedMachine(Machine):
    def __init__(self, world, folder, patch):
        super().__init__(folder, folder)
        self._world = world
        self._sink = logger.add(self._log, level="INFO", format="{level} {message}")
        patch.chdir(folder)
        patch.setattr(cli, "_prepare_process", lambda saves_first: None)
        patch.setattr(sys, "argv", sys.argv)
        patch.setattr(sys, "path", list(sys.path))

    def python(self, *arguments):
        for name in "stdout", "stderr":  # only now, since pytest replaces them between a test's phases
            if not isinstance(getattr(sys, name), _OfEachProcess):
                setattr(sys, name, _OfEachProcess(self._world, name))
        return self._launch(partial(Simulated, self._world), arguments, {})

    def kill(self):
        for process in self.processes:
            process.popen.kill()

    def close(self):
        logger.remove(self._sink)
        super().close()

    def _log(self, line):
        if file := self._world.process.local.get("stderr"):
            file.write(line)
