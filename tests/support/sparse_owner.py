"""A coordinator of `support.sparse.Net`, for tests that kill it."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import swarmpulse
from support import FAST, LOOPBACK
from support.sparse import TASK, Net

options = {"state_dir": "run", "host_maddrs": LOOPBACK, "dashboard": "off"}
with swarmpulse.coordinate("run", model=Net(), task=TASK, **options, **FAST) as coordinator:
    coordinator.wait()
