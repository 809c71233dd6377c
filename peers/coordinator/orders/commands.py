"""What an organiser can order. It all goes into the database, and a coordinator delivers it from there."""

import time
from collections.abc import Callable
from typing import Any

from loguru import logger

from swarmpulse.peers.coordinator.options import ExtendOptions, InviteOptions, ReturnOption, StepOption, TuneOptions
from swarmpulse.peers.coordinator.orders.name_lookup import find_invitations, find_peer, find_signer
from swarmpulse.peers.coordinator.store.database import Database
from swarmpulse.schemas.base import MAX_SENTENCE
from swarmpulse.schemas.decision import Action, Decision
from swarmpulse.schemas.spec import MAX_BANS, MAX_OPERATORS, MAX_REVOKED, MAX_STANDBYS, Rollback
from swarmpulse.schemas.status import RunStatus
from swarmpulse.schemas.text import printable
from swarmpulse.swarm.control.extension import extended
from swarmpulse.swarm.control.policy import decide
from swarmpulse.swarm.protocol.admission import Invitation
from swarmpulse.swarm.protocol.credentials import JOIN_LINE_FILE, Credentials
from swarmpulse.swarm.protocol.identity import Identity
from swarmpulse.swarm.runtime.errors import ConfigError
from swarmpulse.swarm.runtime.options import Duration
from swarmpulse.swarm.runtime.state_folder import StateFolder

_LIMITS = {"banned": MAX_BANS, "revoked": MAX_REVOKED, "standbys": MAX_STANDBYS, "operators": MAX_OPERATORS}


class Commands:
    """Each order raises `ConfigError` if it cannot be given. `Coordinator` documents them.

    `status` gives the run's figures, and `on_order` is called when something new is in the database.
    """

    def __init__(
        self,
        folder: StateFolder,
        database: Database,
        status: Callable[[], RunStatus],
        on_order: Callable[[], None] = lambda: None,
    ) -> None:
        self._folder = folder
        self._database = database
        self._status = status
        self._on_order = on_order

    def stop(
        self, reason: str = "stopped by the organiser", *, now: bool = False, at_step: int | None = None
    ) -> Decision:
        at_step = StepOption.parse({"at_step": at_step}).at_step
        status = self._status()
        with self._database.writing():
            stop = self._database.orders().stop
            if at_step is not None:
                if now:
                    raise ConfigError("--now and --at_step contradict each other. Give one.")
                if status.step is not None and at_step <= status.step and stop is None:
                    raise ConfigError(f"The run is at step {status.step:,} already. Name a later step, or none.")
                stop = self._decide("stop_at", reason, status, at_step=at_step)
            elif now and (stop is None or stop.at_step is not None):
                stop = self._decide("stop", reason, status, at_step=None)
            elif stop is None:
                stop = self._decide("stop", reason, status)
        self._on_order()
        return stop

    def pause(self, reason: str = "paused by the organiser") -> Decision:
        return self._order("pause", reason)

    def resume(self, reason: str = "resumed by the organiser") -> Decision:
        return self._order("resume", reason)

    def checkpoint(self, reason: str = "the organiser asks for a checkpoint") -> Decision:
        return self._order("checkpoint", reason)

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
    ) -> Decision:
        wishes = {name: value for name, value in locals().items() if name in ExtendOptions.model_fields}
        options = ExtendOptions.parse(wishes, "--{}".format)
        status = self._status()
        targets = options.model_dump(exclude={"more_time"}, exclude_none=True)
        self._own_key("extend it")
        with self._database.writing():
            before = self._database.orders()
            now = time.time()
            try:
                spec, change = extended(before, status, targets, options.more_time, now)
            except ValueError as error:
                raise ConfigError(f"{error}.") from None
            self._database.revise(spec, f"extended: {change}")
            if before.has_ended(now) and self._database.orders().paused:
                self._decide("resume", "the run is reopened", status)
            decision = self._decide("extend", reason or change, status)
        self._on_order()
        return decision

    def tune(
        self, reason: str | None = None, *, learning_rate: float | None = None, target_batch_size: int | None = None
    ) -> None:
        given = {"learning_rate": learning_rate, "target_batch_size": target_batch_size}
        wishes = TuneOptions.parse(given, "--{}".format).model_dump(exclude_none=True)
        if not wishes:
            raise ConfigError("Give --learning_rate, --target_batch_size or both.")
        self._own_key("tune it")
        with self._database.writing():
            spec = self._database.spec()
            if not spec.task.coordinator_steps:
                raise ConfigError("Only a sparse run can be tuned: all-reduce peers each step their own optimizer.")
            old = spec.task.tunables | {"learning_rate": spec.optimizer.learning_rate}
            if change := ", ".join(
                f"{name} {old[name]:g} to {new:g}" for name, new in wishes.items() if new != old[name]
            ):
                why = f": {_checked(reason)}" if reason else ""
                self._database.revise(
                    spec.chosen(wishes).model_copy(update={"task": spec.task.tuned(wishes)}), f"tuned {change}{why}"
                )
            if self._database.orders().has_ended(time.time()):
                logger.warning("The run has ended, so this holds only once `swarmpulse extend` reopens it.")
        self._on_order()

    def rollback(self, to_step: int, reason: str | None = None) -> Rollback:
        to_step = ReturnOption.parse({"to_step": to_step}, "--{}".format).to_step
        self._own_key("roll it back")
        if not self._database.spec().task.coordinator_steps:
            raise ConfigError("Only a sparse run can be rolled back. Start a new one with --init_from a checkpoint.")
        from swarmpulse.swarm.rounds.chain.rollback import require_kept  # imports PyTorch

        require_kept(self._folder.path, to_step)
        why = f": {_checked(reason)}" if reason else ""
        status = self._status()
        with self._database.writing():
            orders = self._database.orders()
            if orders.stop is not None and orders.halt(time.time(), to_step, shared=True) is None:
                # Or peers would train their way back to the step that the stop names.
                self._decide("stop", orders.stop.reason, status, at_step=None, cause=orders.stop.cause)
            spec = self._database.spec()
            order = Rollback(revision=spec.revision + 1, to_step=to_step)
            self._database.revise(spec.model_copy(update={"rollback": order}), f"rolled back to step {to_step:,}{why}")
        self._on_order()
        return order

    def ban(self, peer: str, reason: str | None = None, *, undo: bool = False) -> str:
        self._own_key("ban")
        peer_id, name = find_peer(self._database.ledger(), peer, among=self._database.spec().banned if undo else None)
        self._change_list("banned", [peer_id], undo, f"{'unbanned' if undo else 'banned'} {name}", reason)
        return peer_id

    def invite(self, name: str, *, expires: Duration | None = None, observer: bool = False) -> str:
        options = InviteOptions.parse({"name": name, "expires": expires}, "--{}".format)
        spec = self._database.spec()
        if not spec.invite_only:
            raise ConfigError(
                f"This run has no invitations: all join with the line in {self._folder.path / JOIN_LINE_FILE}. "
                "For one each, start a new run with --invite_only."
            )
        now = time.time()
        expires_at = None if options.expires is None else now + options.expires
        invitation = Invitation.issue(self._own_key("invite"), spec, options.name, expires_at, observer)
        self._database.add_invitation(invitation.grant, now)
        return invitation.reveal()

    def revoke(self, invitation: str, reason: str | None = None, *, undo: bool = False) -> list[str]:
        self._own_key("revoke")
        grants = find_invitations(self._database.invitations(), invitation)
        ids = [grant.id for grant in grants]
        verb = "restored" if undo else "revoked"
        self._change_list("revoked", ids, undo, f"{verb} the invitation of {grants[0].name}", reason)
        return ids

    def add_standby(self, coordinator: str, reason: str | None = None, *, undo: bool = False) -> None:
        signer = find_signer(coordinator, self._own_key("name standbys").id)
        self._change_list("standbys", [signer], undo, f"{'removed' if undo else 'added'} the standby {signer}", reason)

    def add_operator(self, operator: str, reason: str | None = None, *, undo: bool = False) -> None:
        key = find_signer(operator, self._own_key("name operators").id)
        self._change_list("operators", [key], undo, f"{'removed' if undo else 'added'} the operator {key}", reason)

    def _key(self) -> Identity:
        return Identity.load(Credentials(self._folder).signing_key_path())

    def _own_key(self, deed: str) -> Identity:
        if self._folder.memory.standby:
            raise ConfigError(f"{self._folder.path} is a standby's. Only the run's owner can {deed}.")
        return self._key()

    def _order(self, action: Action, reason: str) -> Decision:
        status = self._status()
        with self._database.writing():
            decision = self._decide(action, reason, status)
        self._on_order()
        return decision

    def _decide(self, action: Action, reason: str, status: RunStatus, **changes: Any) -> Decision:
        orders = self._database.orders()
        signer = self._key().id
        now = time.time()
        if self._folder.memory.standby and signer not in self._database.spec().standbys:
            raise ConfigError(f"Peers do not obey this standby yet. Have the owner run: swarmpulse standby {signer}")
        if orders.has_ended(now) and action != "stop":
            raise ConfigError(f"The run has ended ({orders.run_state(now)[1]}). `swarmpulse extend` reopens it.")
        decision = decide(orders, status, signer, action, "organiser", _checked(reason), now).model_copy(update=changes)
        self._database.add_decisions([decision])
        return decision

    def _change_list(self, field: str, items: list[str], undo: bool, change: str, reason: str | None) -> None:
        with self._database.writing():
            spec = self._database.spec()
            old = getattr(spec, field)
            new = [each for each in old if each not in items] if undo else list(dict.fromkeys([*old, *items]))
            if len(new) > _LIMITS[field]:
                raise ConfigError(f"A run's list of {field} holds {_LIMITS[field]} at most. Undo an earlier one first.")
            if new != old:
                self._database.revise(
                    spec.model_copy(update={field: new}), f"{change}: {_checked(reason)}" if reason else change
                )
        self._on_order()


def _checked(reason: str) -> str:
    if len(reason) > MAX_SENTENCE:
        raise ConfigError(f"The reason has {len(reason)} characters. Shorten it to {MAX_SENTENCE}.")
    return printable(reason)
