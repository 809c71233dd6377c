"""What every `SyncMethod` must do without a network. integration/training/test_weight_sync.py has the rest."""

import subprocess
import sys
from typing import get_args

import pytest

from swarmpulse.schemas.task import SyncChoice, Task
from swarmpulse.swarm.methods import method_of


@pytest.mark.parametrize("name", get_args(SyncChoice.model_fields["method"].annotation))
def test_its_costs_grow_with_the_model(name):
    task = Task(sync=SyncChoice(method=name))
    small, large = (method_of(task).costs(task, parameters) for parameters in (10**7, 10**8))
    assert large.upload_per_step > 5 * small.upload_per_step > 0
    assert large.download_per_step > 5 * small.download_per_step > 0
    assert bool(large.coordinator_memory) == task.coordinator_steps


def test_finding_a_method_does_not_import_pytorch():
    code = "import sys, swarmpulse.swarm.methods; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
