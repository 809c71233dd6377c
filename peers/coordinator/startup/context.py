"""Creating a run in a state folder, taking up the one that is there, or joining another's as its standby."""

import re
import time
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, NamedTuple

from loguru import logger

from swarmpulse.peers.coordinator.options import CoordinatorOptions
from swarmpulse.peers.coordinator.startup.lost_run import EarlierRun, find_earlier_run, recover
from swarmpulse.peers.coordinator.startup.own_records import TIME_TO_REDIAL, ask_swarm, own_keys, restore_orders
from swarmpulse.peers.coordinator.startup.spec_draft import differences, next_spec
from swarmpulse.peers.coordinator.startup.task_check import check_task
from swarmpulse.peers.coordinator.store.database import FILE_NAME, Database
from swarmpulse.peers.coordinator.store.run_store import default_folder, other_run_in
from swarmpulse.schemas.calls import Offer
from swarmpulse.schemas.chain import Start
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.schemas.stored import NodeMemory
from swarmpulse.swarm.allreduce.coordinator.notices import tell_upload
from swarmpulse.swarm.network.connect import enter, reenter, start_fixed_node
from swarmpulse.swarm.network.discovery import discover
from swarmpulse.swarm.network.subscriber import Subscriber, adopt
from swarmpulse.swarm.protocol.admission import Invitation
from swarmpulse.swarm.protocol.credentials import Credentials
from swarmpulse.swarm.protocol.identity import Identity
from swarmpulse.swarm.protocol.run_key import RunKey, key_for_run, key_problem
from swarmpulse.swarm.runtime.closing import quietly_closing
from swarmpulse.swarm.runtime.errors import ConfigError, JoinError
from swarmpulse.swarm.runtime.file_systems import require_shared_locks
from swarmpulse.swarm.runtime.state_folder import StateFolder
from swarmpulse.swarm.sync.kept_models import CHAIN_FOLDER

if TYPE_CHECKING:
    from swarmpulse.swarm.dht.node import Node


class RunContext(NamedTuple):
    """A coordinator's place in a run. The database holds the spec."""

    folder: StateFolder
    database: Database
    identity: Identity
    node: "Node"
    run: Offer
    invitation: Invitation | None
    resumed: bool
    former_address: str | None = None
    """If our state folder is a copy, the address at which the original coordinator listened."""

    @property
    def owns(self) -> bool:
        return self.identity.id == self.run.owner

    @property
    def spec(self) -> RunSpec:
        return self.database.spec()


def open_context(options: CoordinatorOptions, stack: ExitStack) -> RunContext:
    """Create or resume the run, or join it as a standby. Everything that is opened goes on `stack`."""
    standby = options.standby or (options.state_dir is not None and StateFolder(options.state_dir).memory.standby)
    return _stand_by(options, stack) if standby else _own(options, stack)


def _own(options: CoordinatorOptions, stack: ExitStack) -> RunContext:
    folder, database, draft = _open_run(options, stack)
    memory = folder.memory
    had_key = Credentials(folder).signing_key_path(options.identity_path).exists()
    identity = Credentials(folder).identity(options.identity_path)
    run = Offer(run_id=draft.run_id, owner=identity.id)
    resumed = database.orders().spec is not None
    lost_database = had_key and not resumed
    if (folder.path / CHAIN_FOLDER).exists():
        from swarmpulse.swarm.rounds.chain.salvage import mend_head  # imports PyTorch

        mend_head(folder.path, identity, database.model_step(), has_standbys=bool(draft.standbys))
    earlier = find_earlier_run(folder.path, options, identity) if lost_database else EarlierRun()
    draft = draft.model_copy(update={"instance": earlier.instance or draft.instance})
    start = None
    if not lost_database:
        start = _prepare_model(folder, database, identity, draft, options)
    invited = draft.invite_only or (earlier.instance is not None and options.invitation is not None)
    invitation = Invitation.issue(identity, draft, "coordinator", None, observer=False) if invited else None
    node, seeds = start_fixed_node(folder, options, invitation)
    stack.enter_context(quietly_closing(node, "the DHT node"))
    node.watch_keys(own_keys(identity, run.run_id))
    is_copy = memory.birthmark not in (None, folder.disk_id())
    if resumed:
        adopt(node, run, draft)
        reenter(node, folder, seeds)
        restored = is_copy or memory.edition > database.edition()
        restore_orders(database, ask_swarm(node, TIME_TO_REDIAL if restored else 0))
    elif seeds:
        enter(node, seeds, options.join_timeout)
    if lost_database:
        resumed = recover(database, options, ask_swarm(node, 0 if seeds else _time_to_redial(options, memory)), earlier)
        start = _prepare_model(folder, database, identity, database.spec() if resumed else draft, options)
    with database.writing():  # an organiser may have revised the spec while the node started
        draft = _draft(options, database) if resumed else draft
        key = RunKey.of(identity, draft.instance)
        has_key = draft.key_mark is not None if resumed else not (options.public or draft.invite_only)
        settled = {
            "contact": None if node.id == identity.id else node.id,
            "start": (start or draft.start) if draft.task.coordinator_steps else None,
            "key_mark": key.mark if has_key else None,
        }
        _store_spec(database, options, draft.model_copy(update=settled))
    node.use_key(key if has_key else None)
    # Remembered only after a successful start, so that mistyped seeds do not stick.
    folder.remember(initial_peers=seeds, owners={run.run_id: identity.id}, birthmark=folder.disk_id())
    former_address = memory.join_line.split()[3] if is_copy and memory.join_line else None
    return RunContext(folder, database, identity, node, run, invitation, resumed, former_address)


def _time_to_redial(options: CoordinatorOptions, memory: NodeMemory) -> float:
    """How long to wait for peers to redial us: not at all, unless we listen on a port that they know."""
    addresses = options.host_maddrs or memory.host_maddrs
    return TIME_TO_REDIAL if any(not re.search(r"/(tcp|udp)/0(/|$)", each) for each in addresses) else 0


def _prepare_model(
    folder: StateFolder, database: Database, identity: Identity, spec: RunSpec, options: CoordinatorOptions
) -> Start | None:
    if not spec.task.coordinator_steps:
        return None
    from swarmpulse.peers.coordinator.startup.initial_model import prepare_chain  # imports PyTorch

    return prepare_chain(folder.path, identity, spec, options, database.model_step(), bool(database.noted("recovered")))


def _open_run(options: CoordinatorOptions, stack: ExitStack) -> tuple[StateFolder, Database, RunSpec]:
    """Open the folder and database, and draft the spec without storing it. Bad settings leave no folder behind."""
    path = options.state_dir or (default_folder(options.run_id) if options.run_id else None)
    parameters = None
    if is_new := path is None or not (path / FILE_NAME).exists():
        spec = _draft(options, None)
        parameters = None if spec.own_model else check_task(spec.task, options)
    assert path is not None
    require_shared_locks(path)
    folder = stack.enter_context(closing(StateFolder.claim(path, "coordinator")))
    database = stack.enter_context(closing(Database(path)))
    if (old := database.orders().spec) is not None:
        if options.run_id not in (None, old.run_id):
            raise other_run_in(path, old.run_id)
        _keep_identity(folder, options)
    spec = _draft(options, database)
    trained = database.model_step() or any(each.samples for each in database.ledger())
    task = spec.task.tuned(old.task.tunables) if old and old.task.coordinator_steps else spec.task
    is_another = old is None or (task, spec.own_model) != (old.task, old.own_model)
    if old is not None and is_another and trained:
        changes = differences("task", old.task.model_dump(mode="json"), task.model_dump(mode="json"))
        raise ConfigError(
            f"The task differs from the one that the run in {path} has been trained on: "
            f"{'; '.join(changes) or 'it had no model= of its own'}. "
            "Restore it, or start a new run with another --run_id and --state_dir."
        )
    if is_another and not is_new and not spec.own_model:
        parameters = check_task(spec.task, options)
    if parameters is not None and not spec.task.coordinator_steps:
        tell_upload(spec.task, parameters)
    if spec.task.coordinator_steps and options.task is not None and "sync" not in options.task.model_fields_set:
        for name in sorted(options.task.model_fields_set & {"compression", "timing"}):
            logger.warning('This run uses sparse rounds, and task.{} needs sync = {{ method = "allreduce" }}.', name)
    return folder, database, spec


def _store_spec(database: Database, options: CoordinatorOptions, spec: RunSpec) -> None:
    orders = database.orders()
    now = time.time()
    if (old := orders.spec) is None:
        database.add_spec(spec.model_copy(update={"started_at": now}))  # start-up is not part of the time limit
    elif spec != old and orders.has_ended(now):
        logger.warning("The run has ended, so the new settings change nothing. `swarmpulse extend` reopens it.")
        return
    elif spec != old:
        changed = ", ".join(key for key in RunSpec.model_fields if getattr(spec, key) != getattr(old, key))
        logger.info("Changed since the last start: {}.", changed)
        database.revise(spec, f"restarted with another {changed}")
    database.note_given(options.given_settings())


def _draft(options: CoordinatorOptions, database: Database | None) -> RunSpec:
    old = database.orders().spec if database else None
    if (run_id := old.run_id if old else options.run_id) is None:
        raise ConfigError("A new run needs a name. Add --run_id my-run.")
    return next_spec(options, run_id, old, database.given() if database else {}, time.time())


def _keep_identity(folder: StateFolder, options: CoordinatorOptions) -> None:
    """Refuse to resume without the owner's key. With another, we could count the peers but not stop them."""
    path = Credentials(folder).signing_key_path(options.identity_path)
    if not path.exists():
        raise ConfigError(f"{path} is missing, and this run's peers obey only that key. Restore it.")
    owners = list(folder.memory.owners.values())
    if owners and Identity.load(path).id not in owners:
        raise ConfigError(f"{path} is not the key of this run's owner, {owners[0]}. Use the run's own identity file.")


def _stand_by(options: CoordinatorOptions, stack: ExitStack) -> RunContext:
    folder = stack.enter_context(closing(StateFolder.claim(options.state_dir, "standby")))
    require_shared_locks(folder.path)
    database = stack.enter_context(closing(Database(folder.path)))
    spec = database.orders().spec
    if spec is not None and not folder.memory.standby:
        raise ConfigError(f"{folder.path} is the owner's folder of run {spec.run_id}. Give the standby its own.")
    if spec is not None and options.run_id not in (None, spec.run_id):
        raise other_run_in(folder.path, spec.run_id)
    if spec is None and not options.initial_peers:
        raise ConfigError("A standby needs --initial_peers. Take the address from the owner's join line.")
    if options.model is not None:
        logger.warning("A standby takes the model from its owner, so it ignores model=.")
    if ignored := options.spec_settings():
        logger.warning("A standby takes the run's settings from its owner, so it ignores {}.", ", ".join(ignored))
    identity = Credentials(folder).identity(options.identity_path)
    invitation = Credentials(folder).invitation(options.invitation, [] if spec else options.initial_peers)
    options = options.model_copy(update={"invitation": invitation})
    node, seeds = start_fixed_node(folder, options, invitation)
    stack.enter_context(quietly_closing(node, "the DHT node"))
    if node.id != identity.id:
        raise ConfigError("A standby cannot use an RSA identity file. Leave out --identity_path.")
    if spec is None:
        run = _find_run(node, enter(node, seeds, options.join_timeout), options, database, folder)
    else:
        run = Offer(run_id=spec.run_id, owner=folder.memory.owners[spec.run_id])
        adopt(node, run, spec)
        reenter(node, folder, seeds)
    key = key_for_run(database.spec(), Credentials(folder).run_keys(options.run_keys))
    if problem := key_problem(database.spec(), key):
        raise JoinError(problem)
    node.use_key(key)
    folder.remember(initial_peers=seeds)
    Credentials(folder).keep_invitation(invitation, seeds)
    Credentials(folder).keep_run_key(key)
    return RunContext(folder, database, identity, node, run, invitation, resumed=spec is not None)


def _find_run(
    node: "Node", seeds: list[str], options: CoordinatorOptions, database: Database, folder: StateFolder
) -> Offer:
    timeout = options.join_timeout
    run = discover(node, seeds, options, timeout=timeout, need_owner=True)
    with closing(Subscriber(node, run)) as subscriber:
        subscriber.start()
        if not subscriber.wait_for(lambda orders: orders.spec, timeout):
            raise JoinError(f"Coordinator {run.owner} has published no run {run.run_id}. Check that it is up.")
    assert subscriber.orders.spec is not None
    folder.remember(standby=True, owners={run.run_id: run.owner})
    database.add_spec(subscriber.orders.spec)
    return run
