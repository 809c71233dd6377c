"""Notices when files of a running coordinator's chain have been damaged."""

import math
import time
from contextlib import suppress

from swarmpulse.swarm.rounds.chain.chain import Chain
from swarmpulse.swarm.rounds.chain.files import DAMAGED_FOLDER
from swarmpulse.swarm.rounds.chain.salvage import last_damage
from swarmpulse.swarm.rounds.coordinator.blob_repair import BlobRepair
from swarmpulse.swarm.sync.kept_models import CHAIN_FOLDER
from swarmpulse.swarm.sync.model_keeper import KeeperContext

_LOOK_PERIOD = 1.0
_THOROUGH_PERIOD = 60.0


class ChainWatch:
    """Watches the folder where any process sets damaged blobs aside. Only the thread that owns the chain may use it."""

    def __init__(self, context: KeeperContext) -> None:
        self.repair = BlobRepair(context)
        self._state_dir = context.folder.path
        self._looked_at = self._searched_at = -math.inf
        self._set_aside_at: int | None = None
        self._last_note: list[str] = []

    @property
    def warnings(self) -> list[str]:
        return self.repair.warnings or self._last_note

    def lacks_steps(self, chain: Chain) -> bool:
        """Whether a step or snapshot has lost a blob. Call it at every turn. `repair` handles the other blobs."""
        now = time.monotonic()
        if now - self._looked_at < _LOOK_PERIOD:
            return False
        self._looked_at = now
        self._last_note = last_damage(self._state_dir)
        set_aside_at = None
        with suppress(OSError):
            set_aside_at = (self._state_dir / CHAIN_FOLDER / DAMAGED_FOLDER).stat().st_mtime_ns
        if set_aside_at == self._set_aside_at and now - self._searched_at < _THOROUGH_PERIOD:
            return False
        self._set_aside_at, self._searched_at = set_aside_at, now
        self.repair.look(chain.link.step.model, chain.info)
        return chain.lacks_steps()

    def close(self) -> None:
        self.repair.close()
