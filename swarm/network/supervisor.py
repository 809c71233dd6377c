"""Keeps a node in the swarm: restarts it if it dies or hangs, and redials old neighbours if it has none left."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from loguru import logger

from swarmpulse.swarm.protocol.addresses import peer_id_in
from swarmpulse.swarm.runtime.state_folder import StateFolder
from swarmpulse.swarm.runtime.worker import Worker

if TYPE_CHECKING:
    from swarmpulse.swarm.dht.node import Node

_CHECK_PERIOD = 0.5
_NEIGHBOUR_PERIOD = 2.0
_ANSWER_TIMEOUT = 10.0
_SILENCES_OF_A_FROZEN_NODE = 3
_REMEMBERED = 16


class Supervisor:
    """Restarts a node's process in the background when it dies or hangs, and remembers its neighbours."""

    def __init__(self, node: "Node", folder: StateFolder, on_return: Callable[[], None] = lambda: None) -> None:
        self._node = node
        self._folder = folder
        self._on_return = on_return
        self._looked_at = -_NEIGHBOUR_PERIOD
        self._silences = 0
        self._is_reviving = False
        self._worker = Worker("reconnection", self._turn)
        self._worker.start()

    def close(self) -> None:
        self._worker.close()

    def _turn(self) -> float:
        node = self._node
        if node.can_revive and (not node.alive or self._silences >= _SILENCES_OF_A_FROZEN_NODE):
            logger.warning(
                "The network process {}. Starting it again under the same identity.", "hangs" if node.alive else "died"
            )
            self._silences = 0
            self._is_reviving = True
            node.revive()
            self._finish_revival()
        if time.monotonic() - self._looked_at >= _NEIGHBOUR_PERIOD:
            self._silences = 0 if node.answers(_ANSWER_TIMEOUT) else self._silences + 1
            self._looked_at = time.monotonic()
            if self._silences:
                return _CHECK_PERIOD
            if self._is_reviving:  # the revival failed halfway
                node.replay_calls()
                self._finish_revival()
            if neighbours := node.neighbours():
                self._folder.remember(neighbours=_keep_some_old(neighbours, self._folder.memory.neighbours))
            else:
                node.dial_once(self._folder.memory.neighbours)
        return _CHECK_PERIOD

    def _finish_revival(self) -> None:
        self._node.dial_once(self._folder.memory.neighbours)
        self._on_return()
        self._is_reviving = False


def _keep_some_old(current: list[str], remembered: list[str]) -> list[str]:
    """Current neighbours, then older ones: in an outage they vanish one by one, and the last may not come back."""
    ids = set(map(peer_id_in, current))
    return [*current, *(each for each in remembered if peer_id_in(each) not in ids)][:_REMEMBERED]
