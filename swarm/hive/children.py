"""hivemind forks processes that would outlive a killed parent."""

import contextlib
import gc
import multiprocessing.util
import os
import resource
import shutil
import signal
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hivemind.p2p import P2P
from hivemind.p2p.p2p_daemon_bindings.control import ControlClient

_WATCH_PERIOD = 0.2
_LONGEST_SOCKET_FOLDER = 50  # a socket's whole path must fit in about 100 bytes
_OPEN_FILES = 32768
_forking = threading.local()


def make_socket_folder() -> Path:
    short_enough = len(tempfile.gettempdir()) <= _LONGEST_SOCKET_FOLDER
    return Path(tempfile.mkdtemp(prefix="swarmpulse-", dir=None if short_enough else "/tmp"))


@contextlib.contextmanager
def tied_to_this_process(socket_folder: Path) -> Iterator[None]:
    """Processes that this thread forks in the block keep their sockets in `socket_folder`, and die when we do."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < _OPEN_FILES:  # each shared tensor and each connection takes one
        with contextlib.suppress(OSError, ValueError):
            wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    _forking.plan = os.getpid(), socket_folder, multiprocessing.util.get_temp_dir()
    try:
        yield
    finally:
        _forking.plan = None


def kill_family(pid: int) -> None:
    """End a child that was forked in `tied_to_this_process`, and the daemon that it may have started."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


class LiveCalls(dict[Any, Any]):
    """A reply to a cancelled call kills the daemon client's reader task, unless that call no longer seems pending."""

    def __contains__(self, call_id: object) -> bool:
        return call_id in self.keys() and not self[call_id].done()


def _after_fork() -> None:
    plan, _forking.plan = getattr(_forking, "plan", None), None
    if plan is None:
        return
    parent, socket_folder, multiprocessing_folder = plan
    # In a group of their own, they miss the terminal's Ctrl-C, and are still there to carry the goodbye.
    os.setpgid(0, 0)
    gc.freeze()  # or the collector would search, and so copy, all that the parent has
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    P2P._UNIX_SOCKET_PREFIX = f"/unix{socket_folder}/"
    _mend_daemon_client()
    threading.Thread(target=_outlast, args=(parent, [socket_folder, multiprocessing_folder]), daemon=True).start()


def _mend_daemon_client() -> None:
    connect, make_arguments = ControlClient._ensure_persistent_conn, P2P._make_process_args

    async def connect_with_live_calls(client: ControlClient) -> None:
        client._pending_calls = LiveCalls()
        await connect(client)

    def arguments_with_static_relays(*args: object, **flags: object) -> Any:
        """While it may discover relays, the daemon waits three minutes for four of them before it uses any."""
        return make_arguments(*args, **flags, **({"relayDiscovery": False} if "trustedRelays" in flags else {}))

    ControlClient._ensure_persistent_conn = connect_with_live_calls
    P2P._make_process_args = staticmethod(arguments_with_static_relays)


def _outlast(parent: int, litter: list[Path]) -> None:
    while os.getppid() == parent:
        time.sleep(_WATCH_PERIOD)
    for folder in litter:
        shutil.rmtree(folder, ignore_errors=True)
    kill_family(os.getpid())


os.register_at_fork(after_in_child=_after_fork)
