"""What joining costs a training loop."""

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from statistics import mean, median

import stock
import torch
from measuring import LOOPBACK, RUN, check, elsewhere

import swarmpulse

STEP_TIME = 0.010


@contextmanager
def coordinator() -> Iterator[object]:
    """Peers report ten times as often as by default, so that each short block of steps holds several reports."""
    options = {"host_maddrs": LOOPBACK, "dashboard": "off", "report_period": 1}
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


def slowdown(micro_batches: int, addresses: list[str], turns: int) -> float:
    """A joined loop and a lone one take short turns, so that the machine's own swings reach both alike."""
    with elsewhere(Trainee, micro_batches, addresses) as joined, elsewhere(Trainee, micro_batches, None) as alone:
        times = [(joined("train", 3), alone("train", 3)) for _ in range(10 + turns)][10:]
    return sum(each for each, _ in times) / sum(each for _, each in times)


# Both are timed right after a step, which leaves the processor's caches cold, and both are given a float.


def our_call_time(peer: swarmpulse.Peer, step: Callable[[], torch.Tensor], steps: int) -> float:
    times = []
    for number in range(steps, 2 * steps):
        loss, began = step().item(), time.perf_counter()
        peer.report(step=number, loss=loss, samples=32, tokens=16384)
        peer.should_stop()
        times.append(time.perf_counter() - began)
    return mean(times)


def stock_call_time(step: Callable[[], torch.Tensor], steps: int) -> float:
    times = []
    with ExitStack() as stack:
        seeds = stock.start(stack, [], client_mode=False).get_visible_maddrs()
        dht, (_, subkey) = stock.start(stack, seeds, client_mode=True), swarmpulse.make_validators(RUN)
        for number in range(steps):
            loss, began = step().item(), time.perf_counter()
            metrics = swarmpulse.LocalMetrics(
                step=number, samples_per_second=1.0, samples_accumulated=32, loss=loss, mini_steps=1
            )
            stored = dht.store(stock.KEY, metrics.dict(), time.time() + 600, subkey=subkey, return_future=True)
            times.append(time.perf_counter() - began)
            check(stored.result(), "a stock publish failed")  # or they would pile up, and block
    return mean(times)


def measure(pairs: int, steps: int) -> dict[str, float]:
    probe = make_step(10)
    micro_batches = round(10 * STEP_TIME / median(timed(probe) for _ in range(50)))
    step = make_step(micro_batches)
    with tempfile.TemporaryDirectory() as folder, elsewhere(coordinator) as remote:
        addresses = remote("__getattribute__", "addresses")
        ratios = [slowdown(micro_batches, addresses, steps // 3) for _ in range(pairs)]
        with swarmpulse.join(addresses, host_maddrs=LOOPBACK, state_dir=folder) as peer:
            ours = our_call_time(peer, step, steps)
    theirs = stock_call_time(step, steps)
    return {"ours": ours, "stock": theirs, "slowdown": median(ratios), "least": min(ratios), "most": max(ratios)}
