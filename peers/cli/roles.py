"""The commands that start a role. Each takes the flags that were given, and returns the exit code."""

import gc
import time
from contextlib import suppress
from typing import Any

from swarmpulse.peers.bootstrap import BootstrapOptions, serve
from swarmpulse.peers.cli.flags import as_flag
from swarmpulse.peers.coordinator.coordinator import Coordinator
from swarmpulse.peers.coordinator.options import load_options
from swarmpulse.peers.demo import DemoOptions, run_demo
from swarmpulse.peers.doctor import examine
from swarmpulse.peers.guards.signals import exit_on_second_interrupt, interruptible
from swarmpulse.peers.observer.display import watching
from swarmpulse.peers.peer.peer import Peer
from swarmpulse.peers.training.options import TrainerOptions
from swarmpulse.swarm.errors import ConfigError

_WATCH_PERIOD = 1.0


def demo(flags: dict[str, Any]) -> int:
    return run_demo(DemoOptions.parse(flags, as_flag))


def coordinator(flags: dict[str, Any]) -> int:
    options = load_options(flags, as_flag)
    with Coordinator(options) as running, watching() as show:
        spare_the_collector()
        while not (ended := running.wait(0.25)) or options.keep_serving:
            with suppress(OSError):  # a full disk or a closed pipe must not end the run
                show(running.status())
            time.sleep(_WATCH_PERIOD if ended else 0)
        show(running.status())
    return running.exit_code


def spare_the_collector() -> None:
    """Reports are many and form no cycles, and PyTorch's objects last. Searching them took a third of each refresh.

    This concerns the whole process, so the command does it and `coordinate` does not.
    """
    gc.freeze()
    gc.set_threshold(200_000)


def peer(flags: dict[str, Any]) -> int:
    options = TrainerOptions.parse(flags, as_flag)
    for path in options.data:
        if not path.is_file():
            raise ConfigError(f"--data: {path} is not a file. Check the path; for a folder, write {path}/*.txt.")
    from swarmpulse.peers.training.device import choose_device

    device = choose_device(options.device)
    if device.type == "cpu":
        options = options.model_copy(update={"max_gpu_temp": None})
    gpus = [device.index or 0] if device.type == "cuda" else []
    with Peer(options, need_spec=True, gpus=gpus) as joined:
        if joined.reason is None and joined.spec is not None:
            with interruptible():  # there is nothing to save yet, and a download can take long
                from swarmpulse.peers.training.trainer import Trainer

                trainer = Trainer(joined, joined.spec, options, device)
            exit_on_second_interrupt()
            trainer.run()
    return joined.exit_code


def doctor(flags: dict[str, Any]) -> int:
    exit_code = 0
    for finding in examine(flags):
        print(f"{finding.verdict:<5}{finding.topic:<13}{finding.text}", flush=True)
        exit_code = exit_code or finding.exit_code
    return exit_code


def bootstrap(flags: dict[str, Any]) -> int:
    serve(BootstrapOptions.parse(flags, as_flag))
    return 0
