"""What an order needs to act on a run: its database, its status, and its signing key."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from swarmpulse.peers.coordinator.store.database import Database
from swarmpulse.schemas.base import MAX_SENTENCE
from swarmpulse.schemas.decision import Action, Decision
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.schemas.status import RunStatus
from swarmpulse.schemas.text import printable
from swarmpulse.swarm.control.policy import decide
from swarmpulse.swarm.protocol.credentials import Credentials
from swarmpulse.swarm.protocol.identity import Identity
from swarmpulse.swarm.runtime.errors import ConfigError
from swarmpulse.swarm.runtime.state_folder import StateFolder


@dataclass(frozen=True)
class RunControls:
    """Stores a run's decisions and spec revisions. Its methods raise `ConfigError` if the order is not allowed."""

    folder: StateFolder
    database: Database
    status: Callable[[], RunStatus]

    def owner_key(self, deed: str) -> Identity:
        """The owner's key. Raises on a standby, where `deed` ends the sentence "Only the run's owner can"."""
        if self.folder.memory.standby:
            raise ConfigError(f"{self.folder.path} is a standby's. Only the run's owner can {deed}.")
        return self._key()

    def decide(self, action: Action, reason: str, **changes: Any) -> Decision:
        """Store a decision. `changes` replace fields that the policy would have filled in."""
        status = self.status()
        signer = self._key().id
        with self.database.writing():
            orders = self.database.orders()
            now = time.time()
            if self.folder.memory.standby and signer not in self.database.spec().standbys:
                raise ConfigError(
                    f"Peers do not obey this standby yet. Have the owner run: swarmpulse standby {signer}"
                )
            if orders.has_ended(now) and action != "stop":
                raise ConfigError(f"The run has ended ({orders.run_state(now)[1]}). `swarmpulse extend` reopens it.")
            decision = decide(orders, status, signer, action, "organiser", _checked(reason), now)
            decision = decision.model_copy(update=changes)
            self.database.add_decisions([decision])
        return decision

    def revise(self, spec: RunSpec, change: str, reason: str | None) -> None:
        """Store a new revision of the spec. Read the old one under the same `database.writing()`."""
        self.database.revise(spec, f"{change}: {_checked(reason)}" if reason else change)

    def _key(self) -> Identity:
        return Identity.load(Credentials(self.folder).signing_key_path())


def _checked(reason: str) -> str:
    if len(reason) > MAX_SENTENCE:
        raise ConfigError(f"The reason has {len(reason)} characters. Shorten it to {MAX_SENTENCE}.")
    return printable(reason)
