"""Creating a run in a state folder, or taking up the one that is there."""

import time
from contextlib import ExitStack, closing

from loguru import logger

from swarmpulse.peers.coordinator.books import default_folder, other_run_in
from swarmpulse.peers.coordinator.database import FILE_NAME, Database
from swarmpulse.peers.coordinator.options import CoordinatorOptions, next_spec
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.schemas.task import TINY_GPT
from swarmpulse.swarm.core.orders import Orders
from swarmpulse.swarm.errors import ConfigError
from swarmpulse.swarm.folder import StateFolder
from swarmpulse.swarm.identity import Identity


def open_run(options: CoordinatorOptions, stack: ExitStack) -> tuple[StateFolder, Database, RunSpec]:
    """The spec is checked but not stored yet. Settings that do not fit together leave no folder behind."""
    path = options.state_dir or (default_folder(options.run_id) if options.run_id else None)
    if path is None or not (path / FILE_NAME).exists():
        _draft(options, Orders())
    assert path is not None
    if options.task is not None and options.task.model.config not in ({}, TINY_GPT):
        from swarmpulse.peers.training.architecture import check_config  # imports transformers

        check_config(options.task)
    folder = stack.enter_context(closing(StateFolder.claim(path, "coordinator")))
    database = stack.enter_context(closing(Database(path)))
    orders = database.orders()
    if orders.spec is not None:
        if options.run_id not in (None, orders.spec.run_id):
            raise other_run_in(path, orders.spec.run_id)
        _keep_identity(folder, options)
    spec = _draft(options, orders)
    if (
        orders.spec is not None
        and spec.task != orders.spec.task
        and any(each.samples for each in database.last_turn()[0])
    ):
        raise ConfigError(
            f"The task differs from the one that the run in {path} has been trained on. "
            "Restore it, or start a new run with another --run_id and --state_dir."
        )
    return folder, database, spec


def store_spec(database: Database, spec: RunSpec) -> RunSpec:
    orders = database.orders()
    old = orders.spec
    if old is None:
        spec = spec.model_copy(update={"started_at": time.time()})  # start-up is not part of the time limit
    elif spec == old:
        return old
    elif orders.run_state(time.time())[0] in ("stopped", "timed_out"):
        logger.warning("The run has ended, so the new settings change nothing.")
        return old
    else:
        changed = [key for key in RunSpec.model_fields if getattr(spec, key) != getattr(old, key)]
        logger.info("Changed since the last start: {}.", ", ".join(changed))
        spec = spec.model_copy(update={"revision": old.revision + 1})
    database.add_spec(spec)
    return spec


def _draft(options: CoordinatorOptions, orders: Orders) -> RunSpec:
    run_id = orders.spec.run_id if orders.spec else options.run_id
    if run_id is None:
        raise ConfigError("A new run needs a name. Add --run_id my-run.")
    return next_spec(options, run_id, orders.spec, time.time())


def _keep_identity(folder: StateFolder, options: CoordinatorOptions) -> None:
    """Peers obey one key. With another, the coordinator would count them but could not stop them."""
    path = folder.signing_key_path(options.identity_path)
    if not path.exists():
        raise ConfigError(f"{path} is missing, and this run's peers obey only that key. Restore it.")
    owners = list(folder.memory.owners.values())
    if owners and Identity.load(path).id not in owners:
        raise ConfigError(f"{path} is not the key of this run's owner, {owners[0]}. Use the run's own identity file.")
