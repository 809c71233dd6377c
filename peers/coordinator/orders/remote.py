"""Carries out the orders that a run's operators send from other machines."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from loguru import logger
from pydantic import ValidationError

from swarmpulse.peers.coordinator.orders import ORDERS
from swarmpulse.peers.coordinator.orders.controls import RunControls
from swarmpulse.peers.coordinator.orders.order import DecisionOrder, Order, order_type
from swarmpulse.peers.coordinator.recorder import Recorder
from swarmpulse.peers.coordinator.startup.context import RunContext
from swarmpulse.schemas.calls import STEER
from swarmpulse.schemas.spec import Rollback, RunSpec
from swarmpulse.schemas.steering import Outcome, SentOrder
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
    """Answers operators' `STEER` calls one at a time, in a background thread of the owner's coordinator."""

    def __init__(
        self, context: RunContext, controls: RunControls, recorder: Recorder, on_order: Callable[[], None]
    ) -> None:
        self._context = context
        self._controls = controls
        self._on_order = on_order
        self._recorder = recorder
        self._answering = threading.Lock()
        self._worker = Worker("remote orders", self._turn)
        self._worker.start()

    def close(self) -> None:
        """Stop, but first finish the current answer: its operator may have just stopped the run."""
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
            sent = self._parse(body)
            order = order_type(sent.command).from_flags(sent.flags)
            text = self._decide(order) if isinstance(order, DecisionOrder) else self._revise(order)
        except SwarmpulseError as error:
            return Outcome(text=str(error), exit_code=error.exit_code)
        logger.info("The operator {} has sent the command {}.", operator, sent.command)
        self._recorder.note("coordinator", f"the operator {operator} sent the command {sent.command}")
        return Outcome(text=text)

    def _parse(self, body: bytes) -> SentOrder:
        sent = None
        with suppress(ValidationError):
            sent = SentOrder.model_validate_json(body)
        if sent is None or sent.command not in ORDERS or not order_type(sent.command).for_operators:
            raise ConfigError("The coordinator does not know this order. Upgrade its swarmpulse.")
        if sent.run_id != self._context.run.run_id:
            raise ConfigError(f"That coordinator's run is {self._context.run.run_id}. Check --run_id.")
        return sent

    def _decide(self, order: DecisionOrder) -> str:
        before = self._controls.status()
        acks = AckTracker(order.give(self._controls), min(order.ack_timeout, _LONGEST_WAIT), before, time.monotonic())
        self._on_order()

        def is_over() -> bool:
            acks.update(self._controls.status(), self._context.database.orders())
            return acks.closes(time.monotonic()) or self._worker.closing

        wait_until(is_over, _LONGEST_WAIT)
        return decision_in_words(acks)

    def _revise(self, order: Order) -> str:
        with self._context.database.writing():
            before = self._context.spec
            order.give(self._controls)
            after = self._context.spec
        self._on_order()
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
