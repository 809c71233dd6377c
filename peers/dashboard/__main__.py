"""The process that `DashboardHost` starts. Arguments: the state folder, a listening socket, the coordinator's PID."""

import os
import select
import socket
import sys
import threading
import time
from pathlib import Path

from swarmpulse.peers.coordinator.dashboard_host import LINGERING
from swarmpulse.peers.coordinator.store.run_store import RunStore
from swarmpulse.peers.dashboard.app import serve
from swarmpulse.peers.dashboard.closing_notice import ClosingNotice

_PERIOD = 0.2


def _exit_with_parent(parent: int, notice: ClosingNotice) -> None:
    """Exit with the coordinator. If it closed cleanly (a byte on stdin), first let open pages get the last figures."""
    while os.getppid() == parent:
        if select.select([sys.stdin], [], [], _PERIOD)[0]:
            if os.read(0, 1) and notice.has_visitors:
                notice.is_due = True
                time.sleep(LINGERING)
            break
    os._exit(0)


if __name__ == "__main__":
    state_dir, descriptor, coordinator = sys.argv[1:]
    os.nice(10)
    notice = ClosingNotice()
    threading.Thread(target=_exit_with_parent, args=[int(coordinator), notice], daemon=True).start()
    serve([RunStore(Path(state_dir), None)], socket.socket(fileno=int(descriptor)), notice)
