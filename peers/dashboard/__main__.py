"""What `DashboardHost` starts. Its arguments are the state folder, a listening socket and the coordinator's PID."""

import os
import socket
import sys
import threading
import time
from pathlib import Path

from swarmpulse.peers.coordinator.books import Books
from swarmpulse.peers.dashboard.app import serve


def _outlast(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(0)


if __name__ == "__main__":
    state_dir, descriptor, coordinator = sys.argv[1:]
    os.nice(10)
    threading.Thread(target=_outlast, args=[int(coordinator)], daemon=True).start()
    serve(Books(Path(state_dir), None), socket.socket(fileno=int(descriptor)))
