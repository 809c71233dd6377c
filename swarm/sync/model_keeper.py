"""A coordinator's side of a sync method: the `ModelKeeper`, and what its coordinator gives it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from swarmpulse.schemas.calls import Offer
from swarmpulse.schemas.checks import CheckHistories
from swarmpulse.schemas.history import EventKind, RollbackPoint, StepEntry
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.schemas.status import HeldOut, RunStatus
from swarmpulse.swarm.control.orders import Orders
from swarmpulse.swarm.metrics.ledger import Ledger
from swarmpulse.swarm.protocol.admission import Invitation
from swarmpulse.swarm.protocol.blobs import BlobStore
from swarmpulse.swarm.protocol.identity import Identity
from swarmpulse.swarm.protocol.standings import ModelFacts
from swarmpulse.swarm.runtime.model_process import ModelProcess
from swarmpulse.swarm.runtime.state_folder import StateFolder

if TYPE_CHECKING:
    from swarmpulse.swarm.dht.node import Node


class ModelKeeper(Protocol):
    """Keeps a run's model, in a thread of its own. The refresh thread calls these methods, and none blocks."""

    def before_fold(self, status: RunStatus) -> RunStatus:
        """The previous status, with what the keeper knows better than the peers, before their reports are folded in."""

    def after_fold(self, status: RunStatus) -> RunStatus: ...

    def review(self, orders: Orders, ledger: Ledger, status: RunStatus, *, in_charge: bool) -> ModelFacts:
        """Start whatever is due, and say what peers should know."""

    def needs_peers(self, orders: Orders) -> bool:
        """Whether peers have weights to give or to get after a stop, and so may take long to leave."""

    def is_busy(self, orders: Orders) -> bool:
        """Whether the keeper has unfinished work, for which the coordinator must keep running."""

    def close(self) -> None: ...


class RunRecords(Protocol):
    """The part of the run's database that a keeper uses. `Database` documents it."""

    def writing(self) -> AbstractContextManager[None]: ...
    def orders(self) -> Orders: ...
    def spec(self) -> RunSpec: ...
    def revise(self, spec: RunSpec, change: str) -> None: ...
    def model_step(self) -> int: ...
    def accepted(self) -> dict[str, int] | None: ...
    def note_accepted(self, samples: Mapping[str, int]) -> None: ...
    def taken(self) -> dict[str, int] | None: ...
    def note_taken(self, samples: Mapping[str, int] | None) -> None: ...
    def check_histories(self) -> CheckHistories: ...
    def note_check_histories(self, histories: CheckHistories) -> None: ...
    def rollbacks(self) -> list[RollbackPoint]: ...
    def note_rollback(self, done: RollbackPoint) -> None: ...
    def held_out(self) -> HeldOut | None: ...
    def note_held_out(self, held_out: HeldOut | None) -> None: ...


class StepLog(Protocol):
    """The log of whose updates went into each step. `StepRecord` documents it."""

    def holds(self, digest: str) -> bool: ...
    def add(self, entries: Sequence[StepEntry]) -> None: ...


class Timeline(Protocol):
    """The run's history, as the dashboard shows it. `Recorder` documents it."""

    def note(self, kind: EventKind, text: str) -> None: ...
    def note_kept(self, step: int) -> None: ...
    def note_evaluation(self, held_out: HeldOut, closed_at: float) -> None: ...


class TaskWork(Protocol):
    """The jobs that need the task's model or data, which a keeper does not know. `TaskServices` documents them."""

    def model_files(self) -> dict[str, bytes]: ...
    def remake_shards(self, store: BlobStore) -> None: ...
    def evaluation(self) -> ModelProcess: ...
    def recomputation(self) -> ModelProcess: ...


@dataclass(frozen=True)
class KeeperContext:
    """What a coordinator gives its keeper."""

    folder: StateFolder
    database: RunRecords
    step_log: StepLog
    timeline: Timeline
    task_work: TaskWork
    identity: Identity
    node: "Node"
    run: Offer
    invitation: Invitation | None
    resumed: bool
    deliver_only: bool
    """Whether a command stands in for the coordinator: it serves the model and can end the run, but takes no work."""
    check_share: float
    refresh_now: Callable[[], None]

    @property
    def owns(self) -> bool:
        return self.identity.id == self.run.owner

    @property
    def spec(self) -> RunSpec:
        return self.database.spec()
