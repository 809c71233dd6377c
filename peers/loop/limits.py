"""Where a process's time limit comes from: its caller, and SLURM."""

import os
from typing import Annotated, Self

import psutil
from loguru import logger
from pydantic import Field, model_validator

from swarmpulse.schemas.durations import format_duration
from swarmpulse.swarm.control.time_limit import TimeLimit, default_pre_terminate_time
from swarmpulse.swarm.runtime.options import Minutes, Options


class LimitOptions(Options):
    """A process's own time limit."""

    time_limit: Annotated[Minutes, Field(gt=0)] | None = Field(
        None, description="save and exit with 124 within this time, like 4h (a bare number is minutes)"
    )
    pre_terminate_time: Minutes | None = Field(
        None, description="the part of the time limit kept for saving (default: a tenth, at most 10m)"
    )

    @model_validator(mode="after")
    def _leaves_time_to_train(self) -> Self:
        if self.time_limit and self.pre_terminate_time and self.pre_terminate_time >= self.time_limit:
            raise ValueError(
                f"pre_terminate_time ({format_duration(self.pre_terminate_time)}) leaves nothing of the time limit "
                f"({format_duration(self.time_limit)}). Shorten it; a bare number is minutes"
            )
        return self

    def own_limit(self) -> TimeLimit | None:
        """`time_limit` or SLURM's end, whichever is first. Like a scheduler, it counts from the process's start."""
        started = psutil.Process().create_time()
        ends = [end for end in (self.time_limit and started + self.time_limit, _slurm_end_time()) if end]
        if not ends and "SLURM_JOB_ID" in os.environ and not os.environ.get("SLURM_JOB_END_TIME", "").strip():
            logger.warning("This SLURM does not say when the job ends, so no time limit applies. Give one yourself.")
        if not ends:
            return None
        end = min(ends)
        reserve = self.pre_terminate_time
        if reserve is None:
            reserve = default_pre_terminate_time(max(0, end - started))
        return TimeLimit(end - reserve, end)


def _slurm_end_time() -> float | None:
    text = os.environ.get("SLURM_JOB_END_TIME", "").strip()
    if text.isascii() and text.isdigit():
        return float(text)
    if text:
        logger.warning("SLURM_JOB_END_TIME is {!r:.40}, which is not a UNIX time, so it is ignored.", text)
    return None
