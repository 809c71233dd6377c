"""What joining costs a training loop."""

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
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


def make_step() -> Callable[[], torch.Tensor]:
    """One real step of a small model, on a batch that is sized to take `STEP_TIME`."""
    torch.set_num_threads(1)
    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 1))
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=1e-4), torch.randn(1024, 256)

    def step() -> torch.Tensor:
        loss = (model(batch) - 1).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    for _ in range(3):
        batch = torch.randn(round(len(batch) * STEP_TIME / median(timed(step) for _ in range(20))), 256)
    return step


def timed(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def train(peer: swarmpulse.Peer, step: Callable[[], torch.Tensor], steps: int) -> None:
    for number in range(steps):
        peer.report(step=number, loss=step(), samples=32, tokens=16384)
        check(not peer.should_stop(), "the peer was stopped")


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


def measure(blocks: int, steps: int) -> dict[str, float]:
    step, ratios, ours = make_step(), [], []
    with tempfile.TemporaryDirectory() as folder, elsewhere(coordinator) as remote:
        addresses = remote("__getattribute__", "addresses")

        def alone() -> float:
            return timed(lambda: [step() is None for _ in range(steps)])

        before = alone()
        for _ in range(blocks):
            with swarmpulse.join(addresses, host_maddrs=LOOPBACK, state_dir=folder) as peer:
                joined = timed(partial(train, peer, step, steps))
                ours.append(our_call_time(peer, step, steps))
            after = alone()
            ratios.append(2 * joined / (before + after))
            before = after
    theirs = stock_call_time(step, steps)
    return {
        "ours": median(ours),
        "stock": theirs,
        "slowdown": median(ratios),
        "least": min(ratios),
        "most": max(ratios),
    }
