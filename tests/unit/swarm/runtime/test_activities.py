from types import SimpleNamespace

from swarmpulse.swarm.runtime import activities as module
from swarmpulse.swarm.runtime.activities import Activities


def test_each_moment_counts_once_and_a_transfer_only_while_the_loop_waits(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: now[0]))
    activities = Activities()
    now[0] += 50
    activities.begin()
    with activities.during("transferring"):
        now[0] += 1
        activities.change("waiting", +1)
        now[0] += 2
    now[0] += 4
    activities.change("waiting", -1)
    with activities.during("resting"):
        now[0] += 8
        assert activities.seconds() == {"computing": 1, "transferring": 2, "waiting": 4, "resting": 8}
