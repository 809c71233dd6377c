"""A peer's side of a sync method: the `WeightSync`, and what its peer gives it."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

from swarmpulse.schemas.report import Averaging
from swarmpulse.swarm.control.orders import Halt
from swarmpulse.swarm.network.membership import Membership
from swarmpulse.swarm.runtime.activities import Activities

if TYPE_CHECKING:
    import torch

    from swarmpulse.swarm.sync.step_driver import ParamGroup, StepDriver

Sample: TypeAlias = Any
"""One unit of training data. Only the task's objective knows what it holds."""
Unpack = Callable[[bytes], Sequence[Sample]]
"""Decodes a data shard into its samples."""


class SyncStatus(NamedTuple):
    """A snapshot of a `WeightSync`'s state, which any thread may read."""

    step: int
    """The global step of the weights that the model holds."""
    downloading: bool = False
    has_weights: bool = True
    """False while the model is known not to hold the run's weights, so that its step means nothing."""
    hold: str | None = None
    """Why training must rest."""
    failure: Halt | None = None
    """Why training cannot go on."""
    ends_with_others: bool = False
    """Whether the training peers agree on final weights among themselves, so one that rests alone cannot get them."""


@dataclass(frozen=True)
class SyncContext:
    """What a peer gives its sync."""

    member: Membership
    model: "torch.nn.Module"
    groups: "list[torch.Tensor | ParamGroup]"
    """The parameters to train, as an optimizer takes them."""
    driver: "StepDriver"
    activities: Activities
    """The time accounting. Tell it when the training thread waits outside a step, and when data is transferred."""
    of_task: bool
    """Whether the model is the one that the run's task describes."""
    start_over: bool
    """Train from step 0 if the run's weights are lost."""
    on_jump: Callable[[], None]
    """Call it when the step has changed by a download, and not by training."""
    report_now: Callable[[], None]
    claim_stock_records: Callable[[], None]
    """Call it before writing hivemind's own records, or the coordinator would count this peer twice."""


class SharedOptimizer(Protocol):
    """What the user's loop steps: a `torch.optim.Optimizer` that also knows the swarm's step."""

    @property
    def local_epoch(self) -> int: ...

    @property
    def param_groups(self) -> "Sequence[ParamGroup]": ...


class SampleSource(Protocol):
    """Training data, for the training thread."""

    def take(self, size: int) -> Sequence[Sample] | None:
        """Up to `size` samples, or None if there are none just now."""


class DealtSamples(SampleSource, Protocol):
    """Samples that the coordinator deals out. It may check the work done on them."""

    def witness(self, signs_of: Callable[[list[int]], list[bytes]]) -> None:
        """Record the last batch's witnesses, after backward and before the step. `signs_of` gets its positions."""


class WeightSync(Protocol):
    """Keeps a model's weights equal to the swarm's. The training thread owns it, except where a method says so."""

    @property
    def optimizer(self) -> SharedOptimizer: ...

    def dealt_samples(self, unpack: Unpack) -> DealtSamples | None:
        """This peer's share of the spec's corpus, if the method can deal one."""

    def status(self) -> SyncStatus:
        """The sync's current state. Any thread may call this."""

    def describe(self) -> Averaging:
        """From any thread: the part of a report that is about weights."""

    def load_weights(self, state_dict: Mapping[str, object] | None) -> None:
        """Resume from the optimizer's saved state, or from the swarm. Raises `ConfigError` for another model."""

    def propose(self, settings: Mapping[str, float], defaults: Container[str] = ()) -> None:
        """Propose the script's `learning_rate` and `weight_decay`. `defaults` names those a framework filled in."""

    def pause(self, *, alone: bool) -> None:
        """From any thread: end the waits of a step in progress. Nobody waits for a peer that rests `alone`."""

    def resume(self) -> None: ...

    def interrupt(self, *, at_once: bool) -> None:
        """From any thread: take no further step. `at_once` also ends downloads, and `finalize`."""

    def wind_up(self, cut_short: Callable[[], bool]) -> None:
        """The loop has run out of data. If nobody else trains on, its work makes a last, short step."""

    def finalize(self, timeout: float) -> bool:
        """Load the final weights of a run that has ended. Returns whether the model is known to hold them."""

    def hand_over(self, halt: Halt | None, cut_short: Callable[[], bool]) -> None:
        """Before leaving, give the swarm what only this peer has."""

    def close(self) -> None: ...
