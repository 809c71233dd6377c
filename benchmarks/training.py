"""What joining costs a training loop."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from statistics import median

import torch
from measuring import LOOPBACK, RUN, check, elsewhere, family

import swarmpulse

STEP_TIME = 0.010
TURN = 10  # steps


@contextmanager
def coordinator() -> Iterator[object]:
    """Peers report ten times as often as by default, so that each short block of steps holds several reports."""
    options = {"host_maddrs": LOOPBACK, "dashboard": "off", "public": True, "report_period": 1}
    with tempfile.TemporaryDirectory() as folder, swarmpulse.coordinate(RUN, state_dir=folder, **options) as running:
        yield running


def make_step(micro_batches: int) -> Callable[[], torch.Tensor]:
    """One real step of a small model."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(128, 128), torch.nn.ReLU(), torch.nn.Linear(128, 1))
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=1e-6), torch.randn(128, 128)

    def step() -> torch.Tensor:
        for _ in range(micro_batches):
            loss = (model(batch) - 1).square().mean()
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def timed(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


class Trainee(ExitStack):
    def __init__(self, micro_batches: int, addresses: list[str] | None) -> None:
        super().__init__()
        self.pid = os.getpid()
        self._step, self._steps = make_step(micro_batches), 0
        folder = self.enter_context(tempfile.TemporaryDirectory())
        self._peer = addresses and self.enter_context(
            swarmpulse.join(addresses, host_maddrs=LOOPBACK, state_dir=folder)
        )

    def train(self, steps: int) -> float:
        began = time.perf_counter()
        for _ in range(steps):
            loss, self._steps = self._step(), self._steps + 1
            if self._peer:
                self._peer.report(step=self._steps, loss=loss, samples=32, tokens=16384)
                check(not self._peer.should_stop(), "the peer was stopped")
        return time.perf_counter() - began


def slowdown(micro_batches: int, addresses: list[str], seconds: float) -> float:
    """A joined loop and a lone one take short turns, so that the machine's own swings reach both alike.

    Outside its turn, the peer's processes are stopped: all of its background work falls into its own time.
    """
    with elsewhere(Trainee, micro_batches, addresses) as joined, elsewhere(Trainee, micro_batches, None) as alone:
        processes, times = family(joined("__getattribute__", "pid")), []
        for _ in range(1 + round(seconds / TURN / STEP_TIME / 2)):
            own_time = joined("train", TURN)
            for process in processes:
                process.suspend()
            times.append((own_time, alone("train", TURN)))
            for process in processes:
                process.resume()
    return sum(each for each, _ in times[1:]) / sum(each for _, each in times[1:])


def steps_of_ten_milliseconds() -> int:
    """How many micro-batches make one."""
    probe = make_step(10)
    return round(10 * STEP_TIME / median(timed(probe) for _ in range(50)))


def measure(pairs: int, seconds: float) -> dict[str, float]:
    micro_batches = steps_of_ten_milliseconds()
    with elsewhere(coordinator) as remote:
        ratios = [slowdown(micro_batches, remote("__getattribute__", "addresses"), seconds) for _ in range(pairs)]
    return {"slowdown": median(ratios), "least": min(ratios), "most": max(ratios)}
