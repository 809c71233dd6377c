"""`swarmpulse invite`. It is no `Order`, since nothing has to reach the peers."""

import time
from typing import Annotated

from pydantic import Field, StringConstraints

from swarmpulse.peers.coordinator.orders.controls import RunControls
from swarmpulse.swarm.protocol.admission import Invitation
from swarmpulse.swarm.protocol.credentials import JOIN_LINE_FILE
from swarmpulse.swarm.runtime.errors import ConfigError
from swarmpulse.swarm.runtime.options import Options, Seconds


class Invite(Options):
    name: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=64)] = Field(
        description="whom it is for; others see this name"
    )
    expires: Annotated[Seconds, Field(gt=0)] | None = Field(
        None, description="how long it admits, like 7d (default: the whole run)"
    )
    observer: bool = Field(False, description="it lets its holder watch the run, but not take part")

    def issue(self, run: RunControls) -> str:
        """Record a new invitation, and return its secret, which is stored nowhere."""
        spec = run.database.spec()
        if not spec.invite_only:
            raise ConfigError(
                f"This run has no invitations: all join with the line in {run.folder.path / JOIN_LINE_FILE}. "
                "For one each, start a new run with --invite_only."
            )
        now = time.time()
        expires_at = None if self.expires is None else now + self.expires
        invitation = Invitation.issue(run.owner_key("invite"), spec, self.name, expires_at, self.observer)
        run.database.add_invitation(invitation.grant, now)
        return invitation.reveal()
