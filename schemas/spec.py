"""The owner's description of a run."""

from swarmpulse.schemas.base import Message, Number, PeerId, Period, Positive, Rate, RunId, Timestamp, Token
from swarmpulse.schemas.task import Task

DEFAULT_REPORT_PERIOD = 10.0


class RunSpec(Message):
    run_id: RunId
    instance: Token
    """Drawn when the run is created. It keeps apart runs that reuse a run id."""
    revision: Positive
    started_at: Timestamp
    contact: PeerId | None = None
    """The coordinator's network ID, if it is not the owner's ID: so it is with an RSA identity file."""
    max_steps: Positive | None = None
    max_samples: Positive | None = None
    max_tokens: Positive | None = None
    target_loss: Number | None = None
    time_limit: Rate | None = None
    pre_terminate_time: Rate = 0.0
    stall_timeout: Rate | None = None
    report_period: Period = DEFAULT_REPORT_PERIOD
    refresh_period: Period = 5.0
    task: Task = Task()

    @property
    def deadline(self) -> float | None:
        """When everything must be saved."""
        return None if self.time_limit is None else self.started_at + self.time_limit

    @property
    def stop_time(self) -> float | None:
        """When training ends, which leaves `pre_terminate_time` for saving."""
        return None if self.deadline is None else self.deadline - self.pre_terminate_time
