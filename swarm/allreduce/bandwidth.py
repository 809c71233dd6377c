"""The upload bandwidth that all-reduce needs from a volunteer."""

from swarmpulse.schemas.task import Task

HOME_UPLOAD = 10.0  # Mbit/s
_GRADIENT_BYTES = {"none": 4, "float16": 2, "uniform8bit": 1}
_WEIGHT_BYTES = 4


def allreduce_upload(task: Task, parameters: int) -> tuple[int, float]:
    """Each peer's bytes for one step, and the Mbit/s that it needs for the larger round to end within its timeout.

    This is for two peers. With many, each sends twice as much.
    """
    size = parameters * (_GRADIENT_BYTES[task.compression] + _WEIGHT_BYTES / task.timing.average_state_every)
    return round(size), megabits_for_a_round(parameters, task.timing.averaging_timeout)


def megabits_for_a_round(parameters: int, timeout: float) -> float:
    return 8 * _WEIGHT_BYTES * parameters / timeout / 1e6
