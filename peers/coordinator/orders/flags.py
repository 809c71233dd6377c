"""The flags of each command that steers a run, and the order that they stand for."""

from abc import abstractmethod

from pydantic import Field

from swarmpulse.peers.coordinator.options import ExtendOptions, ReturnOption, StepOption, TuneOptions
from swarmpulse.peers.coordinator.orders.commands import Commands
from swarmpulse.schemas.decision import Decision
from swarmpulse.schemas.spec import Rollback
from swarmpulse.schemas.steering import Command
from swarmpulse.swarm.runtime.options import Options, Seconds


class DecisionFlags(Options):
    """An order that peers acknowledge."""

    reason: str | None = Field(None, description="what peers are told, and what is kept on record")
    ack_timeout: Seconds = Field(30.0, description="how long to wait for peers to acknowledge (default: 30s)")

    @abstractmethod
    def give(self, commands: Commands) -> Decision: ...

    def _wording(self) -> dict[str, str]:
        return {"reason": self.reason} if self.reason else {}


class RevisionFlags(Options):
    """An order that changes the spec."""

    reason: str | None = Field(None, description="what is kept on record")

    @abstractmethod
    def give(self, commands: Commands) -> object: ...


class Stop(StepOption, DecisionFlags):
    now: bool = Field(False, description="do not wait for peers that average weights to reach an agreed step")

    def give(self, commands: Commands) -> Decision:
        return commands.stop(now=self.now, at_step=self.at_step, **self._wording())


class Pause(DecisionFlags):
    def give(self, commands: Commands) -> Decision:
        return commands.pause(**self._wording())


class Resume(DecisionFlags):
    def give(self, commands: Commands) -> Decision:
        return commands.resume(**self._wording())


class Checkpoint(DecisionFlags):
    def give(self, commands: Commands) -> Decision:
        return commands.checkpoint(**self._wording())


class Extend(ExtendOptions, DecisionFlags):
    def give(self, commands: Commands) -> Decision:
        targets = self.model_dump(include=set(ExtendOptions.model_fields), exclude_none=True)
        targets |= {name: f"{targets[name]}s" for name in ("more_time", "time_limit") if name in targets}
        return commands.extend(self.reason or None, **targets)


class Tune(TuneOptions, RevisionFlags):
    def give(self, commands: Commands) -> None:
        commands.tune(self.reason, learning_rate=self.learning_rate, target_batch_size=self.target_batch_size)


class RollBack(ReturnOption, RevisionFlags):
    def give(self, commands: Commands) -> Rollback:
        return commands.rollback(self.to_step, self.reason)


class _ListFlags(RevisionFlags):
    subject: str
    undo: bool = Field(False, description="take it back")


class Ban(_ListFlags):
    def give(self, commands: Commands) -> None:
        commands.ban(self.subject, self.reason, undo=self.undo)


class Revoke(_ListFlags):
    def give(self, commands: Commands) -> None:
        commands.revoke(self.subject, self.reason, undo=self.undo)


class Standby(_ListFlags):
    def give(self, commands: Commands) -> None:
        commands.add_standby(self.subject, self.reason, undo=self.undo)


class Operator(_ListFlags):
    def give(self, commands: Commands) -> None:
        commands.add_operator(self.subject, self.reason, undo=self.undo)


# An operator can name no further key and invite nobody, so removing its own key ends all that it can do.
FOR_OPERATORS: dict[Command, type[DecisionFlags | RevisionFlags]] = {
    "stop": Stop,
    "pause": Pause,
    "resume": Resume,
    "checkpoint": Checkpoint,
    "extend": Extend,
    "tune": Tune,
    "rollback": RollBack,
    "ban": Ban,
    "revoke": Revoke,
}
