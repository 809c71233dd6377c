"""What an organiser can order. It all goes into the database, and a coordinator delivers it from there."""

import time
from abc import ABC, abstractmethod
from typing import Any

from loguru import logger

from swarmpulse.peers.coordinator.database import Database
from swarmpulse.peers.coordinator.options import ExtendOptions, InviteOptions, StepOption
from swarmpulse.peers.coordinator.roster import find_invitations, find_peer, find_signer
from swarmpulse.schemas.decision import Action
from swarmpulse.schemas.spec import MAX_BANS, MAX_REVOKED, MAX_STANDBYS, RunSpec
from swarmpulse.schemas.status import RunStatus
from swarmpulse.schemas.text import printable
from swarmpulse.swarm.admission import Invitation
from swarmpulse.swarm.core.extension import extended
from swarmpulse.swarm.core.orders import Orders
from swarmpulse.swarm.core.policy import decide
from swarmpulse.swarm.errors import ConfigError
from swarmpulse.swarm.folder import StateFolder
from swarmpulse.swarm.identity import Identity
from swarmpulse.swarm.options import Duration

_MAX_REASON = 300
_LIMITS = {"banned": MAX_BANS, "revoked": MAX_REVOKED, "standbys": MAX_STANDBYS}


class Organiser(ABC):
    """Each order raises `ConfigError` if it cannot be given. A standby may stop, pause, resume and checkpoint."""

    _folder: StateFolder
    _database: Database

    @abstractmethod
    def status(self) -> RunStatus: ...

    def stop(self, reason: str = "stopped by the organiser", *, now: bool = False, at_step: int | None = None) -> None:
        """End the run. Peers that average weights first reach an agreed step, unless `now`.

        With `at_step`, the run goes on until that step.
        """
        at_step, status = StepOption.parse({"at_step": at_step}).at_step, self.status()
        with self._database.writing():
            stop = self._orders().stop
            if at_step is not None:
                if now:
                    raise ConfigError("--now and --at_step contradict each other. Give one.")
                if status.step is not None and at_step <= status.step and stop is None:
                    raise ConfigError(f"The run is at step {status.step:,} already. Name a later step, or none.")
                self._decide("stop_at", reason, status, at_step=at_step)
            elif now and (stop is None or stop.at_step is not None):
                self._decide("stop", reason, status, at_step=None)
            elif stop is None:
                self._decide("stop", reason, status)
        self._ordered()

    def pause(self, reason: str = "paused by the organiser") -> None:
        self._order("pause", reason)

    def resume(self, reason: str = "resumed by the organiser") -> None:
        self._order("resume", reason)

    def checkpoint(self, reason: str = "the organiser asks for a checkpoint") -> None:
        """Have every peer save now."""
        self._order("checkpoint", reason)

    def extend(
        self,
        reason: str | None = None,
        *,
        more_time: Duration | None = None,
        time_limit: Duration | None = None,
        max_steps: int | None = None,
        max_samples: int | None = None,
        max_tokens: int | None = None,
        target_loss: float | None = None,
    ) -> None:
        """Give the run more time or a higher target. That also reopens it, and withdraws a planned stop."""
        wishes = {name: value for name, value in locals().items() if name in ExtendOptions.model_fields}
        options, status = ExtendOptions.parse(wishes, "--{}".format), self.status()
        targets = options.model_dump(exclude={"more_time"}, exclude_none=True)
        self._own_key("extend it")
        with self._database.writing():
            before, now = self._orders(), time.time()
            try:
                spec, change = extended(before, status, targets, options.more_time, now)
            except ValueError as error:
                raise ConfigError(f"{error}.") from None
            self._revise(spec, f"extended: {change}")
            if before.has_ended(now) and self._orders().paused:
                self._decide("resume", "the run is reopened", status)
            self._decide("extend", reason or change, status)
        self._ordered()
        schedule = spec.task.optimizer
        if schedule.schedule != "constant" and (schedule.total_steps or 0) < (options.max_steps or 0):
            logger.warning("The task's learning rate still falls to zero at step {:,}.", schedule.total_steps)

    def ban(self, peer: str, reason: str | None = None, *, undo: bool = False) -> str:
        """Take the peer with this ID or name out of all figures, or put it back. Returns its ID."""
        self._own_key("ban")
        peer_id, name = find_peer(self._database.ledger(), peer, among=self._spec().banned if undo else None)
        self._change_list("banned", [peer_id], undo, f"{'unbanned' if undo else 'banned'} {name}", reason)
        return peer_id

    def invite(self, name: str, *, expires: Duration | None = None, observer: bool = False) -> str:
        """A new invitation. It is a secret and is stored nowhere. An `observer` may only watch."""
        options, spec = InviteOptions.parse({"name": name, "expires": expires}, "--{}".format), self._spec()
        if not spec.invite_only:
            raise ConfigError("Anyone can join this run, so it has no invitations. Start a new one with --invite_only.")
        now = time.time()
        expires_at = None if options.expires is None else now + options.expires
        invitation = Invitation.issue(self._own_key("invite"), spec, options.name, expires_at, observer)
        self._database.add_invitation(invitation.grant, now)
        return invitation.reveal()

    def revoke(self, invitation: str, reason: str | None = None, *, undo: bool = False) -> list[str]:
        """Shut out whoever holds an invitation with this name or ID, or let them back. Returns the invitations' IDs."""
        self._own_key("revoke")
        grants = find_invitations(self._database.invitations(), invitation)
        ids, verb = [grant.id for grant in grants], "restored" if undo else "revoked"
        self._change_list("revoked", ids, undo, f"{verb} the invitation of {grants[0].name}", reason)
        return ids

    def add_standby(self, coordinator: str, reason: str | None = None, *, undo: bool = False) -> None:
        """Have peers obey the coordinator with this ID too, or no longer."""
        signer = find_signer(coordinator, self._own_key("name standbys").id)
        self._change_list("standbys", [signer], undo, f"{'removed' if undo else 'added'} the standby {signer}", reason)

    def _ordered(self) -> None:  # noqa: B027
        """Something new is in the database."""

    def _orders(self) -> Orders:
        return self._database.orders()

    def _spec(self) -> RunSpec:
        spec = self._orders().spec
        assert spec is not None
        return spec

    def _key(self) -> Identity:
        return Identity.load(self._folder.signing_key_path())

    def _own_key(self, deed: str) -> Identity:
        if self._folder.memory.standby:
            raise ConfigError(f"{self._folder.path} is a standby's. Only the run's owner can {deed}.")
        return self._key()

    def _order(self, action: Action, reason: str) -> None:
        status = self.status()
        with self._database.writing():
            self._decide(action, reason, status)
        self._ordered()

    def _decide(self, action: Action, reason: str, status: RunStatus, **changes: Any) -> None:
        orders, signer, now = self._orders(), self._key().id, time.time()
        if self._folder.memory.standby and signer not in self._spec().standbys:
            raise ConfigError(f"Peers do not obey this standby yet. Have the owner run: swarmpulse standby {signer}")
        if orders.has_ended(now) and action != "stop":
            raise ConfigError(f"The run has ended ({orders.run_state(now)[1]}). `swarmpulse extend` reopens it.")
        decision = decide(orders, status, signer, action, "organiser", _checked(reason), now).model_copy(update=changes)
        self._database.add_decisions([decision])

    def _change_list(self, field: str, items: list[str], undo: bool, change: str, reason: str | None) -> None:
        with self._database.writing():
            spec = self._spec()
            old = getattr(spec, field)
            new = [each for each in old if each not in items] if undo else list(dict.fromkeys([*old, *items]))
            if len(new) > _LIMITS[field]:
                raise ConfigError(f"A run's list of {field} holds {_LIMITS[field]} at most. Undo an earlier one first.")
            if new != old:
                self._revise(
                    spec.model_copy(update={field: new}), f"{change}: {_checked(reason)}" if reason else change
                )
        self._ordered()

    def _revise(self, spec: RunSpec, change: str) -> None:
        self._database.add_spec(spec.revised(change[:_MAX_REASON], time.time()))


def _checked(reason: str) -> str:
    if len(reason) > _MAX_REASON:
        raise ConfigError(f"The reason has {len(reason)} characters. Shorten it to {_MAX_REASON}.")
    return printable(reason)
