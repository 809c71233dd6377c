"""Creating a run in a state folder, taking up the one that is there, or joining another's as its standby."""

import json
import time
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any, NamedTuple

from loguru import logger

from swarmpulse.peers.coordinator.books import default_folder, other_run_in
from swarmpulse.peers.coordinator.database import FILE_NAME, Database
from swarmpulse.peers.coordinator.options import CoordinatorOptions, next_spec
from swarmpulse.schemas.calls import Offer
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.schemas.task import TINY_GPT
from swarmpulse.swarm.admission import Invitation
from swarmpulse.swarm.closing import quietly_closing
from swarmpulse.swarm.discovery import discover
from swarmpulse.swarm.entry import enter, start_fixed_node
from swarmpulse.swarm.errors import ConfigError, JoinError
from swarmpulse.swarm.folder import StateFolder
from swarmpulse.swarm.follower import Follower
from swarmpulse.swarm.identity import Identity

if TYPE_CHECKING:
    from swarmpulse.swarm.hive.node import Node


class Seat(NamedTuple):
    """A coordinator's place in a run. The database holds the spec."""

    folder: StateFolder
    database: Database
    identity: Identity
    node: "Node"
    run: Offer
    invitation: Invitation | None
    resumed: bool

    @property
    def owns(self) -> bool:
        return self.identity.id == self.run.owner


def take_seat(options: CoordinatorOptions, stack: ExitStack) -> Seat:
    """Everything that it opens goes on `stack`."""
    standby = options.standby or (options.state_dir is not None and StateFolder(options.state_dir).memory.standby)
    return _stand_by(options, stack) if standby else _own(options, stack)


def _own(options: CoordinatorOptions, stack: ExitStack) -> Seat:
    folder, database, draft = _open_run(options, stack)
    identity, resumed = folder.identity(options.identity_path), database.orders().spec is not None
    invitation = Invitation.issue(identity, draft, "coordinator", None, observer=False) if draft.invite_only else None
    node, seeds = start_fixed_node(folder, options, invitation)
    stack.enter_context(quietly_closing(node, "the DHT node"))
    if seeds and not resumed:
        enter(node, seeds, options.join_timeout)
    folder.remember(initial_peers=seeds)  # only now: a mistyped one must not stick
    with database.writing():  # an organiser may have revised the spec while the node started
        draft = _draft(options, database) if resumed else draft
        _store_spec(
            database, options, draft.model_copy(update={"contact": None if node.id == identity.id else node.id})
        )
    folder.remember(owners={draft.run_id: identity.id})
    return Seat(folder, database, identity, node, Offer(run_id=draft.run_id, owner=identity.id), invitation, resumed)


def _open_run(options: CoordinatorOptions, stack: ExitStack) -> tuple[StateFolder, Database, RunSpec]:
    """The spec is checked but not stored yet. Settings that do not fit together leave no folder behind."""
    path = options.state_dir or (default_folder(options.run_id) if options.run_id else None)
    if path is None or not (path / FILE_NAME).exists():
        _draft(options, None)
    assert path is not None
    if options.task is not None and options.task.model.config not in ({}, TINY_GPT):
        from swarmpulse.peers.training.architecture import check_config  # imports transformers

        check_config(options.task)
    folder = stack.enter_context(closing(StateFolder.claim(path, "coordinator")))
    database = stack.enter_context(closing(Database(path)))
    if (old := database.orders().spec) is not None:
        if options.run_id not in (None, old.run_id):
            raise other_run_in(path, old.run_id)
        _keep_identity(folder, options)
    spec = _draft(options, database)
    if old is not None and spec.task != old.task and any(each.samples for each in database.ledger()):
        raise ConfigError(
            f"The task differs from the one that the run in {path} has been trained on. "
            "Restore it, or start a new run with another --run_id and --state_dir."
        )
    return folder, database, spec


def _store_spec(database: Database, options: CoordinatorOptions, spec: RunSpec) -> None:
    orders, now = database.orders(), time.time()
    if (old := orders.spec) is None:
        database.add_spec(spec.model_copy(update={"started_at": now}))  # start-up is not part of the time limit
    elif spec != old and orders.has_ended(now):
        logger.warning("The run has ended, so the new settings change nothing. `swarmpulse extend` reopens it.")
        return
    elif spec != old:
        changed = ", ".join(key for key in RunSpec.model_fields if getattr(spec, key) != getattr(old, key))
        logger.info("Changed since the last start: {}.", changed)
        database.add_spec(spec.revised(f"restarted with another {changed}"[:300], now))
    given = _given_before(database) | {key: value for key, value in options.spec_settings().items() if key != "task"}
    database.note("given", json.dumps(given))


def _given_before(database: Database | None) -> dict[str, Any]:
    return dict(json.loads((database and database.noted("given")) or "{}"))


def _draft(options: CoordinatorOptions, database: Database | None) -> RunSpec:
    old = database.orders().spec if database else None
    if (run_id := old.run_id if old else options.run_id) is None:
        raise ConfigError("A new run needs a name. Add --run_id my-run.")
    return next_spec(options, run_id, old, _given_before(database), time.time())


def _keep_identity(folder: StateFolder, options: CoordinatorOptions) -> None:
    """Peers obey one key. With another, the coordinator would count them but could not stop them."""
    path = folder.signing_key_path(options.identity_path)
    if not path.exists():
        raise ConfigError(f"{path} is missing, and this run's peers obey only that key. Restore it.")
    owners = list(folder.memory.owners.values())
    if owners and Identity.load(path).id not in owners:
        raise ConfigError(f"{path} is not the key of this run's owner, {owners[0]}. Use the run's own identity file.")


def _stand_by(options: CoordinatorOptions, stack: ExitStack) -> Seat:
    folder = stack.enter_context(closing(StateFolder.claim(options.state_dir, "standby")))
    database = stack.enter_context(closing(Database(folder.path)))
    spec = database.orders().spec
    if spec is not None and not folder.memory.standby:
        raise ConfigError(f"{folder.path} is the owner's folder of run {spec.run_id}. Give the standby its own.")
    if spec is not None and options.run_id not in (None, spec.run_id):
        raise other_run_in(folder.path, spec.run_id)
    if spec is None and not options.initial_peers:
        raise ConfigError("A standby needs --initial_peers. Take the address from the owner's join line.")
    if ignored := options.spec_settings():
        logger.warning("A standby takes the run's settings from its owner, so it ignores {}.", ", ".join(ignored))
    identity = folder.identity(options.identity_path)
    invitation = folder.invitation(options.invitation, [] if spec else options.initial_peers)
    options = options.model_copy(update={"invitation": invitation})
    node, seeds = start_fixed_node(folder, options, invitation)
    stack.enter_context(quietly_closing(node, "the DHT node"))
    if node.id != identity.id:
        raise ConfigError("A standby cannot use an RSA identity file. Leave out --identity_path.")
    if spec is None:
        run = _find_run(node, enter(node, seeds, options.join_timeout), options, database, folder)
    else:
        run = Offer(run_id=spec.run_id, owner=folder.memory.owners[spec.run_id])
    folder.remember(initial_peers=seeds)
    folder.keep_invitation(invitation, seeds)
    return Seat(folder, database, identity, node, run, invitation, resumed=spec is not None)


def _find_run(
    node: "Node", seeds: list[str], options: CoordinatorOptions, database: Database, folder: StateFolder
) -> Offer:
    timeout = options.join_timeout
    run = discover(node, seeds, options, timeout=timeout, need_owner=True)
    with closing(Follower(node, run)) as follower:
        follower.start()
        if not follower.wait_for(lambda orders: orders.spec, timeout):
            raise JoinError(f"Coordinator {run.owner} has published no run {run.run_id}. Check that it is up.")
    assert follower.orders.spec is not None
    folder.remember(standby=True, owners={run.run_id: run.owner})
    database.add_spec(follower.orders.spec)
    return run
