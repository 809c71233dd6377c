"""The learning rate at each global step."""

import math

from swarmpulse.schemas.spec import RunSpec
from swarmpulse.schemas.task import OptimizerChoice

AFTER_THE_END = 0.1  # of the full rate, for a run that outlasts its schedule


def learning_rate_factor(choice: OptimizerChoice, step: int) -> float:
    """The learning rate's multiplier for the update after `step`. Never zero: a global step is too costly to waste."""
    if step < choice.warmup_steps:
        return (step + 1) / choice.warmup_steps
    if choice.schedule == "constant" or choice.total_steps is None:
        return 1.0
    if step >= choice.total_steps:
        return AFTER_THE_END
    done = (step - choice.warmup_steps) / (choice.total_steps - choice.warmup_steps)
    return 1 - done if choice.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2


def optimizer_after(spec: RunSpec, steps: int, samples: int) -> OptimizerChoice:
    """The optimizer's settings, with a schedule that ends with the run's `epochs` at the mean step size so far."""
    choice = spec.optimizer
    if spec.epochs is None or spec.corpus is None or choice.total_steps is not None:
        return choice
    size = samples / steps if steps and samples else spec.task.target_batch_size
    total = math.ceil(spec.epochs * spec.corpus.sequences / size)
    return choice.model_copy(update={"total_steps": min(total, spec.max_steps or total)})


def with_stretched_schedule(spec: RunSpec, old: RunSpec) -> RunSpec:
    """`spec`, with its schedule stretched to a raised `max_steps` if it was meant to last the whole run."""
    end = spec.optimizer.total_steps
    if end is None or old.max_steps is None or not old.max_steps <= end < (spec.max_steps or 0):
        return spec
    return spec.model_copy(update={"schedule_end": spec.max_steps})
