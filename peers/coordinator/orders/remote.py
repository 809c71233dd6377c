"""Carries out the orders that a run's operators send from other machines."""

import threading
import time
from collections.abc import Callable

from loguru import logger
from pydantic import ValidationError

from swarmpulse.peers.coordinator.orders.commands import Commands
from swarmpulse.peers.coordinator.orders.flags import FOR_OPERATORS, DecisionFlags, RevisionFlags
from swarmpulse.peers.coordinator.recorder import Recorder
from swarmpulse.peers.coordinator.startup.context import RunContext
from swarmpulse.schemas.calls import STEER
from swarmpulse.schemas.spec import Rollback, RunSpec
from swarmpulse.schemas.status import RunStatus
from swarmpulse.schemas.steering import Order, Outcome
from swarmpulse.swarm.control.ack_tracker import AckTracker
from swarmpulse.swarm.protocol.records import encode
from swarmpulse.swarm.runtime.errors import ConfigError, JoinError, SwarmpulseError
from swarmpulse.swarm.runtime.waiting import wait_until
from swarmpulse.swarm.runtime.worker import Worker

_LONGEST_WAIT = 60.0  # for acknowledgements. The next order waits meanwhile
_CLOSING_TIME = 5.0


def decision_in_words(acks: AckTracker) -> str:
    return f"Decision {acks.decision.number}: {acks.decision.deed} ({acks.decision.reason}). {acks}."


def revision_in_words(before: RunSpec, after: RunSpec) -> str:
    return "That is so already." if after == before else f"Revision {after.revision}: {after.change}."


class RemoteOrders:
    """It works in the background, on the owner's coordinator."""

    def __init__(
        self, context: RunContext, commands: Commands, status: Callable[[], RunStatus], recorder: Recorder
    ) -> None:
        self._context = context
        self._commands = commands
        self._status = status
        self._recorder = recorder
        self._answering = threading.Lock()
        self._worker = Worker("remote orders", self._turn)
        self._worker.start()

    def close(self) -> None:
        """Whoever has just stopped the run still gets an answer."""
        self._worker.close()
        if self._answering.acquire(timeout=_CLOSING_TIME):
            self._answering.release()

    def _turn(self) -> float:
        node = self._context.node
        if (question := node.next_question(STEER)) is not None:
            with self._answering:
                if not self._worker.closing:
                    node.answer(STEER, encode(self._obey(question.caller, question.body)))
        return 0

    def _obey(self, operator: str, body: bytes) -> Outcome:
        if operator not in self._context.spec.operators:
            return Outcome(authorised=False)
        try:
            order = self._parse(body)
            flags = FOR_OPERATORS[order.command].parse(order.flags, "--{}".format)
            text = self._decide(flags) if isinstance(flags, DecisionFlags) else self._revise(flags)
        except SwarmpulseError as error:
            return Outcome(text=str(error), exit_code=error.exit_code)
        logger.info("The operator {} has sent the command {}.", operator, order.command)
        self._recorder.note("coordinator", f"the operator {operator} sent the command {order.command}")
        return Outcome(text=text)

    def _parse(self, body: bytes) -> Order:
        try:
            order = Order.model_validate_json(body)
        except ValidationError:
            raise ConfigError("The coordinator does not know this order. Upgrade its swarmpulse.") from None
        if order.run_id != self._context.run.run_id:
            raise ConfigError(f"That coordinator's run is {self._context.run.run_id}. Check --run_id.")
        return order

    def _decide(self, flags: DecisionFlags) -> str:
        before = self._status()
        acks = AckTracker(flags.give(self._commands), min(flags.ack_timeout, _LONGEST_WAIT), before, time.monotonic())

        def is_over() -> bool:
            acks.update(self._status(), self._context.database.orders())
            return acks.closes(time.monotonic()) or self._worker.closing

        wait_until(is_over, _LONGEST_WAIT)
        return decision_in_words(acks)

    def _revise(self, flags: RevisionFlags) -> str:
        with self._context.database.writing():
            before = self._context.spec
            flags.give(self._commands)
            after = self._context.spec
        if after.rollback is not None and after.rollback != before.rollback:
            self._await_rollback(after.rollback)
        return revision_in_words(before, after)

    def _await_rollback(self, order: Rollback) -> None:
        database = self._context.database
        wait_until(lambda: database.has_settled(order) or self._worker.closing, _LONGEST_WAIT)
        if not database.has_settled(order):
            raise JoinError("The order is recorded, but the coordinator has not carried it out yet. See the timeline.")
        if (spec := database.spec()).rollback is None:
            raise SwarmpulseError(f"Revision {spec.revision}: {spec.change}")
