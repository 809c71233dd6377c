"""What each command does. Each takes the flags that were given, and returns the exit code."""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from typing import Any

from pydantic import Field
from rich.console import Console

from swarmpulse.peers.bootstrap import BootstrapOptions, serve
from swarmpulse.peers.cli.flags import as_flag
from swarmpulse.peers.coordinator.books import Books
from swarmpulse.peers.coordinator.coordinator import Coordinator
from swarmpulse.peers.coordinator.options import load_options
from swarmpulse.peers.demo import DemoOptions, run_demo
from swarmpulse.peers.doctor import examine
from swarmpulse.peers.guards.signals import exit_on_second_interrupt, interruptible
from swarmpulse.peers.observer.display import panel, watching
from swarmpulse.peers.observer.observer import ObserverOptions, observe
from swarmpulse.peers.peer.peer import Peer
from swarmpulse.peers.training.options import TrainerOptions
from swarmpulse.schemas.status import RunStatus
from swarmpulse.swarm.errors import ConfigError

_TABLE_ROWS = 50
_WATCH_PERIOD = 1.0


class StatusOptions(ObserverOptions):
    as_json: bool = False
    watch: bool = Field(False, description="keep showing it until the run ends")

    @staticmethod
    def _is_local(given: Mapping[str, Any]) -> bool:
        return "state_dir" in given


def demo(flags: dict[str, Any]) -> int:
    return run_demo(DemoOptions.parse(flags, as_flag))


def coordinator(flags: dict[str, Any]) -> int:
    options = load_options(flags, as_flag)
    with Coordinator(options) as running, watching() as show:
        while not (ended := running.wait(0.25)) or options.keep_serving:
            show(running.status())
            time.sleep(_WATCH_PERIOD if ended else 0)
        show(running.status())
    return running.exit_code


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


def status(flags: dict[str, Any]) -> int:
    options = StatusOptions.parse(flags, as_flag)
    if options.initial_peers and options.state_dir:
        raise ConfigError("Give either --state_dir, to read the coordinator's folder, or --initial_peers, not both.")
    with ExitStack() as stack:
        look: Callable[[], RunStatus]
        if options.initial_peers:
            look = stack.enter_context(observe(options)).status
        else:
            look = stack.enter_context(closing(Books(options.state_dir, options.run_id))).status
        show: Callable[[RunStatus], None] = _print_json if options.as_json else _print_table
        if options.watch and not options.as_json:
            show = stack.enter_context(watching())
        show(current := look())
        while options.watch and (
            current.state in ("running", "paused") or (current.active_peers and current.coordinator_alive)
        ):
            time.sleep(_WATCH_PERIOD)
            show(current := look())
    return 0


def _print_json(current: RunStatus) -> None:
    print(current.model_dump_json(), flush=True)


def _print_table(current: RunStatus) -> None:
    Console().print(panel(current, _TABLE_ROWS))
