"""Watches for causes to stop or pause from a thread, since a round can block the training thread for minutes."""

from collections.abc import Callable

from swarmpulse.peers.loop.controller import LoopController
from swarmpulse.schemas.report import RUN_PAUSED
from swarmpulse.swarm.network.membership import Membership
from swarmpulse.swarm.runtime.worker import Worker
from swarmpulse.swarm.sync.weight_sync import WeightSync

_PERIOD = 0.2


class RoundWatchdog:
    """Ends the waits of `sync` when its loop must stop or pause, and acknowledges a stop meanwhile."""

    def __init__(
        self, controller: LoopController, member: Membership, sync: WeightSync, acknowledge: Callable[[], None]
    ) -> None:
        self._controller = controller
        self._member = member
        self._sync = sync
        self._acknowledge = acknowledge
        self._worker = Worker("round watchdog", self._turn)
        self._worker.start()

    def close(self) -> None:
        self._worker.close()

    def _turn(self) -> float:
        orders = self._member.orders
        if halt := self._controller.causes.refresh_with_siblings():
            out_of_time = orders.time_for_final_sync(self._member.clock.now()) <= 0
            self._sync.interrupt(at_once=not halt.shared or out_of_time)
        elif reason := self._controller.reason_to_hold():
            self._sync.pause(alone=reason != RUN_PAUSED)
        if orders.stop is not None:
            self._acknowledge()
        return _PERIOD
