"""A running coordinator, as its user sees it."""

from contextlib import ExitStack, closing
from pathlib import Path
from typing import Self, cast

from loguru import logger

from swarmpulse.peers.coordinator.dashboard_host import DashboardHost
from swarmpulse.peers.coordinator.options import CoordinatorOptions
from swarmpulse.peers.coordinator.orders.checkpoint import Checkpoint
from swarmpulse.peers.coordinator.orders.controls import RunControls
from swarmpulse.peers.coordinator.orders.extend import Extend
from swarmpulse.peers.coordinator.orders.invite import Invite
from swarmpulse.peers.coordinator.orders.lists import Ban, Operator, Revoke, Standby
from swarmpulse.peers.coordinator.orders.order import Order
from swarmpulse.peers.coordinator.orders.pause import Pause, Resume
from swarmpulse.peers.coordinator.orders.remote import RemoteOrders
from swarmpulse.peers.coordinator.orders.rollback import RollBack
from swarmpulse.peers.coordinator.orders.stop import Stop
from swarmpulse.peers.coordinator.orders.tune import Tune
from swarmpulse.peers.coordinator.refresh import RefreshLoop
from swarmpulse.peers.coordinator.startup.context import open_context
from swarmpulse.schemas.status import RunStatus
from swarmpulse.swarm.network.connect import announce
from swarmpulse.swarm.protocol.credentials import Credentials
from swarmpulse.swarm.runtime.closing import before_exit
from swarmpulse.swarm.runtime.files import explaining_a_full_disk
from swarmpulse.swarm.runtime.listening import OFF, listen
from swarmpulse.swarm.runtime.options import Duration


class Coordinator:
    """A coordinator, running in the background. Get one from `swarmpulse.coordinate`, and close it, best by `with`.

    Each order raises `ConfigError` if it cannot be given. A standby may stop, pause, resume and checkpoint.
    With `deliver_only`, it delivers orders and counts reports, but decides nothing by itself.
    """

    id: str
    run_id: str
    state_dir: Path
    addresses: list[str]
    join_line: str
    dashboard_url: str | None

    def __init__(self, options: CoordinatorOptions, *, deliver_only: bool = False) -> None:
        if options.dashboard not in (None, OFF):
            listen(options.dashboard).close()  # before a run is created, and its time limit starts
        with explaining_a_full_disk(), ExitStack() as stack:
            self._context = context = open_context(options, stack)
            self.id = context.identity.id
            self.run_id = context.run.run_id
            self.state_dir = context.folder.path
            self.addresses = context.node.join_addresses()
            self.join_line = ""
            self.dashboard_url = None
            self._refresh = RefreshLoop(context, options, stack, deliver_only=deliver_only)
            self._controls = RunControls(context.folder, context.database, self.status)
            if not deliver_only:
                self.join_line = announce(context.node, use_ipfs=options.use_ipfs)
                Credentials(context.folder).keep_join_line(self.join_line)
            if not deliver_only and options.dashboard != OFF:
                self._dashboard = stack.enter_context(closing(DashboardHost(options.dashboard, self.state_dir)))
                self.dashboard_url = self._dashboard.url
                logger.info("The dashboard is at {}", self.dashboard_url)
            self._refresh.start(stack)
            if context.owns:
                remote = RemoteOrders(context, self._controls, self._refresh.recorder, self._refresh.note_order)
                stack.callback(remote.close)
            self._stack = stack.pop_all()
        before_exit(self.close)

    def status(self) -> RunStatus:
        """The figures of the last refresh."""
        return self._refresh.status

    def wait(self, timeout: float | None = None) -> bool:
        """Wait up to `timeout` for the run to end and its peers to leave or time out. Returns whether that happened."""
        return self._refresh.finished.wait(timeout)

    @property
    def exit_code(self) -> int:
        """0 unless the run stalled or diverged. At a time limit only peers exit with 124, to be requeued."""
        return self._refresh.exit_code

    def stop(self, reason: str = "stopped by the organiser", *, now: bool = False, at_step: int | None = None) -> None:
        """End the run. Peers that average weights first reach an agreed step, unless `now`.

        With `at_step`, the run goes on until that step.
        """
        self._give(Stop, reason=reason, now=now, at_step=at_step)

    def pause(self, reason: str = "paused by the organiser") -> None:
        self._give(Pause, reason=reason)

    def resume(self, reason: str = "resumed by the organiser") -> None:
        self._give(Resume, reason=reason)

    def checkpoint(self, reason: str = "the organiser asks for a checkpoint") -> None:
        """Have every peer save now."""
        self._give(Checkpoint, reason=reason)

    def extend(
        self,
        reason: str | None = None,
        *,
        more_time: Duration | None = None,
        time_limit: Duration | None = None,
        max_steps: int | None = None,
        epochs: float | None = None,
        max_samples: int | None = None,
        max_tokens: int | None = None,
        target_loss: float | None = None,
        target_eval_loss: float | None = None,
    ) -> None:
        """Give the run more time or a higher target. That also reopens it, and withdraws a planned stop."""
        self._give(Extend, **{name: value for name, value in locals().items() if name != "self"})

    def tune(
        self, reason: str | None = None, *, learning_rate: float | None = None, target_batch_size: int | None = None
    ) -> None:
        """Change a sparse run's learning rate or the size of its steps, from the open step on."""
        self._give(Tune, reason=reason, learning_rate=learning_rate, target_batch_size=target_batch_size)

    def rollback(self, to_step: int, reason: str | None = None) -> None:
        """Return a sparse run to a recent step, or to that of a kept checkpoint. It happens in the background."""
        self._give(RollBack, to_step=to_step, reason=reason)

    def ban(self, peer: str, reason: str | None = None, *, undo: bool = False) -> str:
        """Take the peer with this ID or name out of all figures, or put it back. Returns its ID."""
        return cast(str, self._give(Ban, subject=peer, reason=reason, undo=undo))

    def invite(self, name: str, *, expires: Duration | None = None, observer: bool = False) -> str:
        """Issue an invitation, and return its secret, which is stored nowhere. An `observer` may only watch."""
        invite = Invite.from_flags({"name": name, "expires": expires, "observer": observer})
        return invite.issue(self._controls)

    def revoke(self, invitation: str, reason: str | None = None, *, undo: bool = False) -> list[str]:
        """Shut out whoever holds an invitation with this name or ID, or let them back. Returns the invitations' IDs."""
        return cast(list[str], self._give(Revoke, subject=invitation, reason=reason, undo=undo))

    def add_standby(self, coordinator: str, reason: str | None = None, *, undo: bool = False) -> None:
        """Have peers obey the coordinator with this ID too, or no longer."""
        self._give(Standby, subject=coordinator, reason=reason, undo=undo)

    def add_operator(self, operator: str, reason: str | None = None, *, undo: bool = False) -> None:
        """Let the key with this ID steer the run from another machine, or no longer."""
        self._give(Operator, subject=operator, reason=reason, undo=undo)

    def close(self) -> None:
        """Shut down without ending the run. A later start resumes it."""
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _give(self, kind: type[Order], **flags: object) -> object:
        result = kind.from_flags(flags).give(self._controls)
        self._refresh.note_order()
        return result
