"""A run whose target is a number of passes over its data."""

import pytest

from support import wait_until
from support.tasks import chat_task
from swarmpulse import ConfigError
from swarmpulse.swarm.rounds.optimizers import step_rule


def test_a_run_ends_with_its_last_epoch_and_so_does_its_schedule_also_when_extended(
    coordinate, volunteer, tmp_path, monkeypatch
):
    factors, real = {}, step_rule.learning_rate_factor
    monkeypatch.setattr(
        step_rule, "learning_rate_factor", lambda choice, step: factors.setdefault(step, real(choice, step))
    )
    task = chat_task(tmp_path, target_batch_size=4, optimizer={"schedule": "linear"})
    coordinator = coordinate(task=task, epochs=2, refresh_period=1)
    assert volunteer(coordinator, batch_size=6).wait() == "reached 2 epochs" and coordinator.wait(60)
    status = coordinator.status()
    assert 2 <= status.passes < 2.5 and status.progress == 1 and status.step == status.model_step == len(factors)
    assert factors[0] == 1 and factors[status.step - 1] < 0.25
    with pytest.raises(ConfigError, match="2 already"):
        coordinator.extend(epochs=2)
    coordinator.extend(epochs=3.5)
    coordinator.close()

    coordinator = coordinate(task=task, epochs=2)
    assert wait_until(lambda: coordinator.status().state == "running" and 0.5 < coordinator.status().progress < 0.75)
    assert volunteer(coordinator).wait() == "reached 3.5 epochs" and coordinator.wait(60)
    assert 3.5 <= coordinator.status().passes < 4 and factors[status.step] > 0.25
