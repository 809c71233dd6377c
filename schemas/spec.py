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
_REPORTS_PER_SECOND = 256  # 16 for each shard
_LONGEST_PERIOD = 300.0
MAX_STANDBYS = 4
MAX_OPERATORS = 4
MAX_BANS = 400
MAX_REVOKED = 500  # with the largest task, these fill one record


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
    """Only `extend` raises it, and that reopens an ended run."""
    started_at: Timestamp
    revised_at: Timestamp | None = None
    change: Sentence | None = None
    """What this revision changed, and why."""
    contact: PeerId | None = None
    """The coordinator's network ID, if it is not the owner's ID: so it is with an RSA identity file."""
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
    """For how many peers the load is spread out. It is 0 in a small swarm."""
    max_speed_ratio: Annotated[Rate, Field(ge=2)] = DEFAULT_SPEED_RATIO
    checkpoint_every: Positive | None = None
    invite_only: bool = False
    key_mark: Token | None = None
    """Of the key in the join line. A public or an invite-only run has none."""
    standbys: Annotated[list[SignerId], Field(max_length=MAX_STANDBYS)] = []
    operators: Annotated[list[SignerId], Field(max_length=MAX_OPERATORS)] = []
    """Keys with which the run may be steered from other machines."""
    banned: Annotated[list[PeerId], Field(max_length=MAX_BANS)] = []
    revoked: Annotated[list[Token], Field(max_length=MAX_REVOKED)] = []
    """The IDs of invitations."""
    task: Task = Task()
    left_open: dict[Setting, WeightDecay | None] = {}
    """The optimizer's settings that the organiser has not chosen, each with what a peer's script has, if any."""
    schedule_end: Positive | None = None
    """It replaces the task's `total_steps` once `max_steps` has been raised beyond that."""
    own_model: bool = False
    """The owner has given its sparse run a model of its own, in place of the task's."""
    start: Start | None = None
    apart: bool = False
    """Another run with this ID is in the swarm, so peers average under a `namespace` of their own."""
    rollback: Rollback | None = None

    @property
    def pinned_task(self) -> Task:
        return self.start.pin(self.task) if self.start else self.task

    @property
    def optimizer(self) -> OptimizerChoice:
        """The task's, as it holds now."""
        changes = {"total_steps": self.schedule_end, **{str(name): value for name, value in self.left_open.items()}}
        return self.task.optimizer.model_copy(update={name: each for name, each in changes.items() if each is not None})

    @property
    def corpus(self) -> Corpus | None:
        return self.start.corpus if self.start else None

    def has_done_epochs(self, passes: float | None) -> bool:
        return self.epochs is not None and passes is not None and passes >= self.epochs

    def passes_after(self, samples: int) -> float | None:
        """For so many dealt sequences. None if none are dealt."""
        return samples / self.corpus.sequences if self.corpus else None

    @property
    def namespace(self) -> str | None:
        """What hivemind's optimizer takes for its `run_id`, if that is not the run's."""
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
        """A coordinator that has not looked for this long was asleep or cut off."""
        return 2 * self.refresh_period + self.report_period

    def chosen(self, names: Container[str]) -> Self:
        """The organiser has now set these settings of the optimizer."""
        return self.model_copy(update={"left_open": {k: v for k, v in self.left_open.items() if k not in names}})

    def revised(self, change: str, now: float) -> Self:
        return self.model_copy(update={"revision": self.revision + 1, "change": change, "revised_at": now})


class Requirements(Message):
    """The part of a `PublishedSpec` that every later release can read."""

    features: Annotated[list[Label], Field(max_length=32)]
    """A peer that lacks one must not train. Unknown keys of the spec are ignored, so they could not tell it that."""


class PublishedSpec(Requirements):
    """The body of a spec's record."""

    spec: RunSpec

    @classmethod
    def of(cls, spec: RunSpec) -> Self:
        task = spec.task
        return cls(features=[task.sync.method, task.objective, task.optimizer.name], spec=spec)
