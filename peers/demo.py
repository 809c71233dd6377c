"""`swarmpulse demo`: a coordinator and three training peers on this machine, from start to finish."""

import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from pydantic import Field

from swarmpulse.peers.coordinator.coordinate import coordinate
from swarmpulse.peers.coordinator.coordinator import Coordinator
from swarmpulse.peers.coordinator.options import Target
from swarmpulse.peers.observer.display import watching
from swarmpulse.schemas.status import RunStatus
from swarmpulse.schemas.stored import CHECKPOINT_INFO_FILE, CheckpointInfo
from swarmpulse.swarm.runtime.errors import ConfigError, SwarmpulseError
from swarmpulse.swarm.runtime.files import load_stored
from swarmpulse.swarm.runtime.options import Options, UserPath

_LOOPBACK = "/ip4/127.0.0.1/tcp/0"
_COMMON_FLAGS = ["--host_maddrs", _LOOPBACK, "--device", "cpu", "--train_on_battery"]
_EARLY = {"alpha": ["--batch_size", "32"], "beta": ["--batch_size", "16"]}
_LATE = {"gamma": ["--batch_size", "16", "--client_mode"]}
_TASK = {
    "sync": {"method": "sparse"},
    "sequence_length": 32,
    "target_batch_size": 512,
    "optimizer": {"learning_rate": 0.003},
}


class DemoOptions(Options):
    """The flags of `swarmpulse demo`."""

    state_dir: UserPath | None = Field(None, description="keep the checkpoints and logs in this new folder")
    max_steps: Target = Field(24, description="how many global steps to train (default: 24)")


def run_demo(options: DemoOptions) -> int:
    if options.state_dir and options.state_dir.exists() and any(options.state_dir.glob("*")):
        raise ConfigError(f"{options.state_dir} is not empty. Give the demo a new folder.")
    print("Starting a coordinator and three peers. gamma joins late, in client mode.", flush=True)
    with ExitStack() as stack:
        root = options.state_dir or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="swarmpulse-demo-")))
        coordinator = stack.enter_context(
            coordinate(
                "demo",
                state_dir=root / "coordinator",
                host_maddrs=_LOOPBACK,
                task=_TASK,
                max_steps=options.max_steps,
                time_limit=f"{300 + 20 * options.max_steps}s",
                report_period=1,
                refresh_period=0.5,
            )
        )
        print(f"Watch it live at {coordinator.dashboard_url}", flush=True)
        peers = {name: _launch(name, flags, coordinator, root, stack) for name, flags in _EARLY.items()}
        with watching() as show:
            while not coordinator.wait(0.25):
                show(status := coordinator.status())
                _check_on(peers, root)
                if status.step and len(peers) == len(_EARLY):
                    with suppress(ConfigError):  # a very short run has ended already
                        coordinator.pause("so that gamma does not miss the whole run")
                    peers |= {name: _launch(name, flags, coordinator, root, stack) for name, flags in _LATE.items()}
                if status.state == "paused" and sum(peer.state == "paused" for peer in status.peers) == len(peers):
                    coordinator.resume("all are here")
            show(coordinator.status())
        for process in peers.values():
            process.wait(60)
        _check_on(peers, root)
        return _summarise(coordinator.status(), root, kept=options.state_dir is not None)


def _launch(name: str, flags: list[str], run: Coordinator, root: Path, stack: ExitStack) -> subprocess.Popen[bytes]:
    # -P keeps the current folder off the path, where a user's own files could shadow a library.
    command = [sys.executable, "-P", "-m", "swarmpulse", "peer", "--initial_peers", run.addresses[0], "--name", name]
    command += ["--state_dir", str(root / name), *_COMMON_FLAGS, *flags]
    with (root / f"{name}.log").open("wb") as log:
        environment = os.environ | {"OMP_NUM_THREADS": "1"}  # the three share this machine's cores
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment)
    stack.callback(_end, process)
    return process


def _end(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(15)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def _check_on(peers: dict[str, subprocess.Popen[bytes]], root: Path) -> None:
    for name, process in peers.items():
        if process.poll():
            log = (root / f"{name}.log").read_text(errors="replace")
            raise SwarmpulseError(
                f"Peer {name} ended with exit code {process.returncode}. Its log ends:\n{log[-2000:]}"
            )


def _summarise(status: RunStatus, root: Path, *, kept: bool) -> int:
    print(f"\nThe run ended: {status.reason}.")
    saved = {
        name: load_stored(info, CheckpointInfo)
        for name in _EARLY | _LATE
        for info in (root / name).glob(f"checkpoints/*/latest/{CHECKPOINT_INFO_FILE}")
    }
    for peer in status.peers:
        info = saved.get(peer.label)
        share = peer.credit / max(1, status.credit)
        weights = f"saved step {info.step}, weights {info.fingerprint}" if info else "saved nothing"
        print(f"  {peer.label:<6} {peer.credit:>7,} samples ({share:>3.0%}), {weights}")
    for name in (_EARLY | _LATE).keys() - saved.keys():
        print(f"  {name} arrived after the end. Give it time with a larger --max_steps.")
    final = load_stored(root / "coordinator/checkpoints/final" / CHECKPOINT_INFO_FILE, CheckpointInfo)
    equal = {(info.step, info.fingerprint) for info in saved.values()} == {(final.step, final.fingerprint)}
    print(f"The weights of all {len(saved)} peers are equal." if equal else "The weights DIFFER.")
    print(f"The coordinator has kept step {final.step}, weights {final.fingerprint}.")
    if kept:
        print(f"The checkpoints and logs are in {root}")
        print(f"To see the dashboard again: swarmpulse dashboard --state_dir {root / 'coordinator'}")
    return 0 if equal and len(saved) == len(_EARLY | _LATE) else 1
