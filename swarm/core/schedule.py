"""The learning rate at each global step."""

import math

from swarmpulse.schemas.task import OptimizerChoice


def learning_rate_factor(choice: OptimizerChoice, step: int) -> float:
    """For the update that follows `step`. The first one is not zero: a global step is too dear to waste."""
    if step < choice.warmup_steps:
        return (step + 1) / choice.warmup_steps
    if choice.schedule == "constant" or choice.total_steps is None:
        return 1.0
    done = min(1.0, (step - choice.warmup_steps) / max(1, choice.total_steps - choice.warmup_steps))
    return 1 - done if choice.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
