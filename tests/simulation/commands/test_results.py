"""Which step `publish` takes."""

import json

import pytest

from support import wait_until
from support.tasks import chat_task
from swarmpulse import ConfigError
from swarmpulse.peers.cli.results import publish


@pytest.mark.parametrize("ever_improves", [True, False])
def test_publish_takes_the_best_step_unless_that_is_the_untrained_one(coordinate, volunteer, tmp_path, ever_improves):
    def published(name, **flags):
        publish({"state_dir": coordinator.state_dir, "output": tmp_path / name, **flags})
        return json.loads((tmp_path / name / "swarmpulse.json").read_text())["step"]

    coordinator = coordinate(task=chat_task(tmp_path, evaluation={"every": 1}), max_steps=10**6)
    if not ever_improves:
        coordinator.tune(learning_rate=10)
    peer = volunteer(coordinator)
    wait_until(lambda: (held_out := coordinator.status().held_out) and held_out.step >= 2)
    coordinator.tune(learning_rate=10)
    wait_until(lambda: coordinator.status().held_out.since_best >= 2)
    coordinator.stop(now=True)
    assert peer.wait() and coordinator.wait(60)
    best, last = coordinator.status().held_out.best_step, coordinator.status().model_step
    assert bool(best) == ever_improves and best < last
    assert (published("default"), published("latest", checkpoint="latest")) == (best or last, last)
    with pytest.raises(ConfigError, match="--provisional is for uploads"):
        published("never", provisional=True)
