"""Prepares the processes that hivemind forks, and ends them with their parent, which they would otherwise outlive."""

import contextlib
import gc
import multiprocessing
import multiprocessing.util
import os
import resource
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from hivemind.p2p import P2P
from hivemind.p2p.p2p_daemon_bindings.control import ControlClient

from swarmpulse.swarm.dht.metering import meter_this_process
from swarmpulse.swarm.runtime.traffic import Traffic

_WATCH_PERIOD = 0.2
_LONGEST_SOCKET_FOLDER = 50  # a socket's whole path must fit in about 100 bytes
_LONGEST_LISTENER_FOLDER = 85
_OPEN_FILES = 32768
_forking = threading.local()


def make_socket_folder() -> Path:
    return Path(tempfile.mkdtemp(prefix="swarmpulse-", dir=_place_for_sockets()))


def _place_for_sockets() -> str:
    usual = tempfile.gettempdir()
    return usual if len(os.fsencode(usual)) <= _LONGEST_SOCKET_FOLDER else "/tmp"


def _multiprocessing_folder() -> str:
    """multiprocessing's temp folder, in /tmp if TMPDIR is too long for the socket that hivemind opens in it."""
    config = multiprocessing.current_process()._config  # type: ignore[attr-defined]
    if len(os.fsencode(config.get("tempdir") or f"{tempfile.gettempdir()}/pymp-12345678")) > _LONGEST_LISTENER_FOLDER:
        config["tempdir"] = folder = tempfile.mkdtemp(prefix="pymp-", dir="/tmp")
        multiprocessing.util.Finalize(None, shutil.rmtree, (folder, True), exitpriority=-100)
    return multiprocessing.util.get_temp_dir()


def raise_open_files_limit() -> int:
    """Raise the limit, since each shared tensor and connection takes a descriptor, and return the one in force."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < _OPEN_FILES:
        with contextlib.suppress(OSError, ValueError):
            wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return wanted
    return sys.maxsize if soft == resource.RLIM_INFINITY else soft


@contextlib.contextmanager
def tied_to_this_process(
    socket_folder: Path, traffic: Traffic, prepare: Callable[[], None] | None = None
) -> Iterator[None]:
    """Processes that this thread forks in the block keep their sockets in `socket_folder`, and die when we do.

    Each begins by calling `prepare`.
    """
    raise_open_files_limit()
    _forking.plan = os.getpid(), socket_folder, _multiprocessing_folder(), traffic, prepare
    try:
        yield
    finally:
        _forking.plan = None


def kill_family(pid: int) -> None:
    """End a child that was forked in `tied_to_this_process`, and the daemon that it may have started."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


class LiveCalls(dict[Any, Any]):
    """The daemon client's pending calls, hiding cancelled ones: a reply to one of those would kill its reader task."""

    def __contains__(self, call_id: object) -> bool:
        return call_id in self.keys() and not self[call_id].done()


def _after_fork() -> None:
    plan = getattr(_forking, "plan", None)
    _forking.plan = None
    if plan is None:
        return
    parent, socket_folder, multiprocessing_folder, traffic, prepare = plan
    # In its own process group, the child misses the terminal's Ctrl-C, and survives to send the peer's last report.
    os.setpgid(0, 0)
    gc.freeze()  # or the collector would scan the parent's objects, and so copy their pages
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    P2P._UNIX_SOCKET_PREFIX = f"/unix{socket_folder}/"
    _patch_daemon_client()
    meter_this_process(traffic)
    if prepare is not None:
        prepare()
    threading.Thread(target=_die_with, args=(parent, [socket_folder, multiprocessing_folder]), daemon=True).start()


def _patch_daemon_client() -> None:
    connect = ControlClient._ensure_persistent_conn
    make_arguments = P2P._make_process_args

    async def connect_with_live_calls(client: ControlClient) -> None:
        client._pending_calls = LiveCalls()
        await connect(client)

    def arguments_with_static_relays(*args: object, **flags: object) -> Any:
        """While it may discover relays, the daemon waits three minutes for four of them before it uses any."""
        return make_arguments(*args, **flags, **({"relayDiscovery": False} if "trustedRelays" in flags else {}))

    ControlClient._ensure_persistent_conn = connect_with_live_calls
    P2P._make_process_args = staticmethod(arguments_with_static_relays)


def _die_with(parent: int, temp_folders: list[Path]) -> None:
    while os.getppid() == parent:
        time.sleep(_WATCH_PERIOD)
    for folder in temp_folders:
        shutil.rmtree(folder, ignore_errors=True)
    kill_family(os.getpid())


os.register_at_fork(after_in_child=_after_fork)
