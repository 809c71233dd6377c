"""What the benchmarks share. They read Linux's own counters."""

import contextlib
import multiprocessing
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil
from loguru import logger

LOOPBACK = "/ip4/127.0.0.1/tcp/0"
RUN = "bench"


def family(pid: int) -> list[psutil.Process]:
    """A DHT process and its daemon."""
    return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]


def cpu_cost(action: Callable[[], object], helpers: list[psutil.Process]) -> float:
    """The CPU seconds that this process and its `helpers` spend on it."""

    def used() -> float:
        return time.process_time() + sum(time.clock_gettime(~each.pid << 3 | 2) for each in helpers)  # its CPU clock

    before = used()
    action()
    return used() - before


def megabytes(processes: list[psutil.Process]) -> float:
    """Pages that they share are counted once."""
    return sum(each.memory_full_info().pss for each in processes) / 1e6


def anonymous_bytes(process: psutil.Process) -> int:
    """With shared memory, but without the libraries and other files that it has mapped."""
    with open(f"/proc/{process.pid}/smaps_rollup") as rollup:
        return sum(1024 * int(line.split()[1]) for line in rollup if line.startswith(("Pss_Anon", "Pss_Shmem")))


def loopback_bytes() -> int:
    """Of the whole machine, headers included."""
    return int(Path("/sys/class/net/lo/statistics/tx_bytes").read_text())


def run_command(folder: Path, *words: str) -> str:
    """Runs a command of swarmpulse's to its end, and returns what it printed."""
    return subprocess.check_output([sys.executable, "-m", "swarmpulse", *words], cwd=folder, text=True)


def check(condition: object, problem: str) -> None:
    if not condition:
        raise SystemExit(f"The benchmark failed: {problem}.")


def wait_until(condition: Callable[[], object], timeout: float, problem: str) -> None:
    give_up = time.monotonic() + timeout
    while not condition():
        check(time.monotonic() < give_up, problem)
        time.sleep(0.02)


@contextlib.contextmanager
def elsewhere(
    make: Callable[..., contextlib.AbstractContextManager[Any]], *args: object
) -> Iterator[Callable[..., Any]]:
    """Opens `make(*args)` in a process of its own, and yields a function that calls its methods by name."""
    near, far = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=_serve, args=(far, make, args))
    process.start()
    far.close()

    def call(*request: object) -> Any:
        near.send(request)
        return near.recv()

    try:
        yield call
    finally:
        with contextlib.suppress(OSError):
            near.send(None)
        process.join(60)
        process.kill()


def _serve(pipe: Any, make: Callable[..., contextlib.AbstractContextManager[Any]], args: tuple[object, ...]) -> None:
    logger.remove()
    multiprocessing.set_start_method("fork", force=True)  # hivemind needs it, and a spawned process inherits "spawn"
    with make(*args) as target, contextlib.suppress(EOFError):
        while request := pipe.recv():
            pipe.send(getattr(target, request[0])(*request[1:]))
