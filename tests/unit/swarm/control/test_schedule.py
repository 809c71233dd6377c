import pytest

from support import make_orders, make_status
from swarmpulse.schemas.task import OptimizerChoice, Task
from swarmpulse.swarm.control.extension import extended
from swarmpulse.swarm.control.schedule import learning_rate_factor


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
@pytest.mark.parametrize("warmup_steps", [0, 3, 10, 20])
def test_no_step_has_the_rate_zero(schedule, warmup_steps):
    choice = OptimizerChoice(schedule=schedule, warmup_steps=warmup_steps, total_steps=10)
    assert all(0 < learning_rate_factor(choice, step) <= 1 for step in range(40))
    assert learning_rate_factor(choice, 39) == 0.1


@pytest.mark.parametrize(("total_steps", "end"), [(10, 40), (20, 40), (5, 5), (50, 50)])
def test_an_extension_stretches_a_schedule_that_was_to_last_the_run(total_steps, end):
    task = Task(optimizer=OptimizerChoice(schedule="cosine", total_steps=total_steps))
    spec, _ = extended(make_orders(task=task, max_steps=10), make_status(), {"max_steps": 40}, None, 0)
    assert spec.optimizer.total_steps == end and spec.task == task
