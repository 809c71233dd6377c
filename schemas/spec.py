"""The owner's description of a run."""

from collections.abc import Container
from typing import Annotated, Self, get_args

from pydantic import Field

from swarmpulse.schemas.base import (
    Count,
    Label,
    Message,
    Number,
    PeerId,
    Period,
    Positive,
    Rate,
    RunId,
    Sentence,
    SignerId,
    Timestamp,
    Token,
)
from swarmpulse.schemas.chain import Corpus, Start
from swarmpulse.schemas.task import Method, ObjectiveName, OptimizerChoice, OptimizerName, Setting, Task, WeightDecay

FEATURES = frozenset(name for kind in (Method, ObjectiveName, OptimizerName) for name in get_args(kind))
DEFAULT_REPORT_PERIOD = 10.0
DEFAULT_SPEED_RATIO = 200.0
_REPORTS_PER_SECOND = 256  # 16 for each DHT shard of reports
_LONGEST_PERIOD = 300.0
MAX_STANDBYS = 4
MAX_OPERATORS = 4
MAX_BANS = 400
MAX_REVOKED = 500  # these lists, at their limits and with the largest task, fill one record


class Rollback(Message):
    """An order to return a sparse run to an earlier step. It has been carried out once a step names its `revision`."""

    revision: Positive
    to_step: Count


class RunSpec(Message):
    """A run's targets, limits, lists and task. Each change is a new revision."""

    run_id: RunId
    instance: Token
    """Drawn when the run is created. It keeps apart runs that reuse a run id."""
    revision: Positive
    term: Count = 0
    """How often an ended run has been reopened. Only `extend` raises it."""
    started_at: Timestamp
    revised_at: Timestamp | None = None
    change: Sentence | None = None
    """What this revision changed, and why."""
    contact: PeerId | None = None
    """The coordinator's network ID if it differs from the owner's ID, as it does with an RSA identity file."""
    max_steps: Positive | None = None
    epochs: Annotated[float, Field(gt=0, le=1e6)] | None = None
    """Passes over the data that the coordinator deals."""
    max_samples: Positive | None = None
    max_tokens: Positive | None = None
    target_loss: Number | None = None
    target_eval_loss: Number | None = None
    patience: Positive | None = None
    """The run ends after so many evaluations in a row that are no better than the best."""
    time_limit: Rate | None = None
    pre_terminate_time: Rate = 0.0
    stall_timeout: Rate | None = None
    report_period: Period = DEFAULT_REPORT_PERIOD
    refresh_period: Period = 5.0
    crowd: Count = 0
    """The number of peers for which periods and quotas are scaled, to spread the load. It is 0 in a small swarm."""
    max_speed_ratio: Annotated[Rate, Field(ge=2)] = DEFAULT_SPEED_RATIO
    checkpoint_every: Positive | None = None
    invite_only: bool = False
    key_mark: Token | None = None
    """The `RunKey.mark` of the key in the join line. A public or an invite-only run has none."""
    standbys: Annotated[list[SignerId], Field(max_length=MAX_STANDBYS)] = []
    operators: Annotated[list[SignerId], Field(max_length=MAX_OPERATORS)] = []
    """Keys with which the run may be steered from other machines."""
    banned: Annotated[list[PeerId], Field(max_length=MAX_BANS)] = []
    revoked: Annotated[list[Token], Field(max_length=MAX_REVOKED)] = []
    """The IDs of revoked invitations."""
    task: Task = Task()
    left_open: dict[Setting, WeightDecay | None] = {}
    """The optimizer settings that the organiser left unset, each with the value from a peer's script, if any."""
    schedule_end: Positive | None = None
    """The schedule's last step. It replaces the task's `total_steps` once `max_steps` has been raised beyond that."""
    own_model: bool = False
    """Whether the owner has given its sparse run a model of its own, in place of the task's."""
    start: Start | None = None
    apart: bool = False
    """Whether another run in the swarm has this ID, so that peers must average under their own `namespace`."""
    rollback: Rollback | None = None

    @property
    def pinned_task(self) -> Task:
        return self.start.pin(self.task) if self.start else self.task

    @property
    def optimizer(self) -> OptimizerChoice:
        """The optimizer settings in force: the task's, overridden by `schedule_end` and `left_open`."""
        changes = {"total_steps": self.schedule_end, **{str(name): value for name, value in self.left_open.items()}}
        return self.task.optimizer.model_copy(update={name: each for name, each in changes.items() if each is not None})

    @property
    def corpus(self) -> Corpus | None:
        return self.start.corpus if self.start else None

    def has_done_epochs(self, passes: float | None) -> bool:
        return self.epochs is not None and passes is not None and passes >= self.epochs

    def passes_after(self, samples: int) -> float | None:
        """How many passes over the corpus `samples` sequences make. None if the coordinator deals no data."""
        return samples / self.corpus.sequences if self.corpus else None

    @property
    def namespace(self) -> str | None:
        """The `run_id` to give hivemind's optimizer, or None if the run's own ID will do."""
        return f"{self.run_id.replace('.', '_')}_{self.instance}" if self.apart else None

    @property
    def deadline(self) -> float | None:
        """When everything must be saved."""
        return None if self.time_limit is None else self.started_at + self.time_limit

    @property
    def stop_time(self) -> float | None:
        """When training ends, which leaves `pre_terminate_time` for saving."""
        return None if self.deadline is None else self.deadline - self.pre_terminate_time

    @property
    def period(self) -> float:
        """How often peers report, given their number."""
        return max(self.report_period, min(self.crowd / _REPORTS_PER_SECOND, _LONGEST_PERIOD))

    @property
    def longest_turn(self) -> float:
        """The longest normal gap between refreshes. After a longer one, the coordinator was asleep or cut off."""
        return 2 * self.refresh_period + self.report_period

    def chosen(self, names: Container[str]) -> Self:
        """A copy in which the optimizer settings `names` count as set by the organiser, and not as `left_open`."""
        return self.model_copy(update={"left_open": {k: v for k, v in self.left_open.items() if k not in names}})

    def revised(self, change: str, now: float) -> Self:
        return self.model_copy(update={"revision": self.revision + 1, "change": change, "revised_at": now})


class Requirements(Message):
    """The part of a `PublishedSpec` that every later release can read."""

    features: Annotated[list[Label], Field(max_length=32)]
    """What a peer must support in order to train. New keys in the spec could not say so, since readers ignore them."""


class PublishedSpec(Requirements):
    """The body of a spec's record."""

    spec: RunSpec

    @classmethod
    def of(cls, spec: RunSpec) -> Self:
        task = spec.task
        return cls(features=[task.sync.method, task.objective, task.optimizer.name], spec=spec)
