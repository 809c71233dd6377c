"""The commands that start a role. Each takes the flags that were given, and returns the exit code."""

import time
from contextlib import suppress
from typing import Any

from swarmpulse.peers.bootstrap import BootstrapOptions, serve
from swarmpulse.peers.coordinator.coordinator import Coordinator
from swarmpulse.peers.coordinator.options import load_options
from swarmpulse.peers.demo import DemoOptions, run_demo
from swarmpulse.peers.doctor import examine
from swarmpulse.peers.observer.display import watching
from swarmpulse.peers.training.options import TrainerOptions
from swarmpulse.peers.volunteer.volunteering import volunteer
from swarmpulse.swarm.runtime.options import as_flag

_WATCH_PERIOD = 1.0


def demo(flags: dict[str, Any]) -> int:
    return run_demo(DemoOptions.from_flags(flags))


def coordinator(flags: dict[str, Any]) -> int:
    options = load_options(flags, as_flag)
    with Coordinator(options) as running, watching() as show:
        while not (ended := running.wait(0.25)) or options.keep_serving:
            with suppress(OSError):  # a full disk or a closed pipe must not end the run
                show(running.status())
            time.sleep(_WATCH_PERIOD if ended else 0)
        show(running.status())
    return running.exit_code


def peer(flags: dict[str, Any]) -> int:
    return volunteer(TrainerOptions.from_flags(flags))


def doctor(flags: dict[str, Any]) -> int:
    exit_code = 0
    for finding in examine(flags):
        print(f"{finding.verdict:<5}{finding.topic:<13}{finding.text}", flush=True)
        exit_code = exit_code or finding.exit_code
    return exit_code


def bootstrap(flags: dict[str, Any]) -> int:
    serve(BootstrapOptions.from_flags(flags))
    return 0
