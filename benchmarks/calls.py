"""The training thread's time in swarmpulse for each step, on the paths that users take.

Each is timed right after a real step, which leaves the processor's caches cold, and is given the loss as a tensor.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from statistics import mean
from types import SimpleNamespace

import stock
import torch
from measuring import LOOPBACK, RUN, check, elsewhere
from training import coordinator, make_step, steps_of_ten_milliseconds

import swarmpulse
from swarmpulse.swarm.network.ports import listening_addresses
from swarmpulse.swarm.protocol.addresses import port_of


def call_time(call: Callable[[int, torch.Tensor], object], steps: int, before: Callable[[], object] = int) -> float:
    step, times = make_step(steps_of_ten_milliseconds()), []
    for number in range(1, steps + 1):
        loss = step()
        before()
        began = time.perf_counter()
        call(number, loss)
        times.append(time.perf_counter() - began)
    return mean(times)


def plain_loop(addresses: list[str], steps: int, *, shares_weights: bool = False) -> float:
    """With `shares_weights`, these are the calls of `swarmpulse peer`, less the optimizer's step."""
    with (
        tempfile.TemporaryDirectory() as folder,
        swarmpulse.join(addresses, host_maddrs=LOOPBACK, state_dir=folder) as peer,
    ):
        if shares_weights:
            peer.optimizer(torch.nn.Linear(1, 1))

        def call(number: int, loss: torch.Tensor) -> None:
            peer.report(step=number, loss=loss, samples=32, tokens=16384)
            check(not peer.should_stop(), "the peer was stopped")

        # Ranks first wait for each other, as they do in DDP's backward pass.
        return call_time(call, steps, lambda: peer.controller.ranks.add_up([0]))


def callback(addresses: list[str], steps: int) -> float:
    """What `TransformersCallback` does for a step: it counts the batch and the loss, reports, and asks."""
    import transformers

    class IdleTrainer(transformers.Trainer):
        def train(self) -> None:
            self.callback_handler.on_train_begin(self.args, self.state, self.control)

        def training_step(self, model: object, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
            return inputs["loss"]

    batch = {"input_ids": torch.ones(32, 512, dtype=torch.long)}
    with (
        tempfile.TemporaryDirectory() as folder,
        swarmpulse.join(addresses, host_maddrs=LOOPBACK, state_dir=folder) as peer,
    ):
        hooks = swarmpulse.TransformersCallback(peer)
        arguments = transformers.TrainingArguments(folder, use_cpu=True)
        trainer = IdleTrainer(torch.nn.Linear(1, 1), arguments, callbacks=[hooks])
        trainer.train()

        def call(number: int, loss: torch.Tensor) -> None:
            trainer.training_step(None, batch | {"loss": loss})
            hooks.on_step_end(arguments, SimpleNamespace(global_step=number), trainer.control)

        return call_time(call, steps)


def two_ranks(addresses: list[str], steps: int) -> float:
    port = port_of(listening_addresses([LOOPBACK], [])[0])
    torchrun = ["-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1", f"--master_port={port}"]
    command = ["env", "GLOO_SOCKET_IFNAME=lo", sys.executable, *torchrun, __file__, json.dumps([addresses, steps])]
    return float(subprocess.check_output(command, stderr=subprocess.DEVNULL).split()[-1])


def stock_publish(steps: int) -> float:
    with ExitStack() as stack:
        seeds = stock.start(stack, [], client_mode=False).get_visible_maddrs()
        dht = stock.start(stack, seeds, client_mode=True)
        _, subkey = swarmpulse.make_validators(RUN)
        stores = []

        def call(number: int, loss: torch.Tensor) -> None:
            metrics = swarmpulse.LocalMetrics(
                step=number, samples_per_second=1.0, samples_accumulated=32, loss=loss.item(), mini_steps=1
            )
            stores.append(dht.store(stock.KEY, metrics.dict(), time.time() + 600, subkey=subkey, return_future=True))

        # Or they would pile up, and block.
        return call_time(call, steps, lambda: check(not stores or stores.pop().result(), "a stock publish failed"))


def measure(steps: int) -> dict[str, float]:
    with elsewhere(coordinator) as remote:
        addresses = remote("__getattribute__", "addresses")
        seconds = {
            "plain_loop": plain_loop(addresses, steps),
            "with_optimizer": plain_loop(addresses, steps, shares_weights=True),
            "callback": callback(addresses, steps),
            "two_ranks": two_ranks(addresses, steps),
        }
    return {f"{name}_microseconds": 1e6 * each for name, each in (seconds | {"stock": stock_publish(steps)}).items()}


if __name__ == "__main__":  # as a rank of `two_ranks`
    torch.distributed.init_process_group("gloo")
    result = plain_loop(*json.loads(sys.argv[1]))
    if torch.distributed.get_rank() == 0:
        print(result)
