"""Recovering a run from the swarm, for an owner that still has its key but has lost its database."""

import time
from pathlib import Path
from typing import NamedTuple

from loguru import logger

from swarmpulse.peers.coordinator.options import CoordinatorOptions
from swarmpulse.peers.coordinator.startup.own_records import OwnRecords
from swarmpulse.peers.coordinator.startup.spec_draft import next_spec
from swarmpulse.peers.coordinator.store.database import Database
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.swarm.control.orders import Orders
from swarmpulse.swarm.control.recovery import made_at
from swarmpulse.swarm.protocol.identity import Identity
from swarmpulse.swarm.runtime.errors import ConfigError
from swarmpulse.swarm.sync.kept_models import CHAIN_FOLDER


class EarlierRun(NamedTuple):
    """What a folder and its flags show of an earlier run."""

    instance: str | None = None
    model_step: int | None = None
    """The last step of the chain in the folder, if one was restored."""


def find_earlier_run(state_dir: Path, options: CoordinatorOptions, owner: Identity) -> EarlierRun:
    if (state_dir / CHAIN_FOLDER).exists():
        from swarmpulse.swarm.rounds.chain.files import stored_head  # imports PyTorch

        if (head := stored_head(state_dir / CHAIN_FOLDER)) is not None and head.step:
            return EarlierRun(head.instance, head.step)
    policy = options.invitation.policy if options.invitation else None
    if policy and (policy.owner, policy.run_id) == (owner.id, options.run_id):
        return EarlierRun(policy.instance)
    return EarlierRun()


def recover(database: Database, options: CoordinatorOptions, found: OwnRecords, earlier: EarlierRun) -> bool:
    """Restore the run in `found`, if any. Without `earlier`, skip one that has ended or trains another task."""
    found = found.of_instance(earlier.instance) if earlier.instance else found
    if (spec := max(found.specs, key=made_at, default=None)) is None:
        return False
    found = found.of_instance(spec.instance)
    has_ended = Orders(spec).with_decisions(found.decisions).has_ended(time.time())
    if earlier.instance is None and (has_ended or not _trains_task_of(options, spec)):
        why = "has ended" if has_ended else "trains another task"
        logger.info("The swarm knows an earlier run {} of this key. It {}, so this one is new.", spec.run_id, why)
        return False
    last = max((each.status for each in found.summaries), key=lambda each: each.updated_at, default=None)
    with database.writing():
        database.add_spec(spec)
        database.add_decisions(found.decisions)
        database.note_given(options.given_settings())  # or the flags of the first start would undo an extension
        database.note("recovered", time.time())
        if last is not None:
            database.save_turn([], last.model_copy(update={"coordinator_alive": True}))
    counted = f" It had counted {last.samples_total:,} samples." if last else ""
    logger.warning(
        "Recovered run {} from the swarm, with its own targets, deadline and decisions. Lost are its history, its list "
        "of invitations, and the credit for work whose reports have expired.{} For a new run, give another --run_id.",
        spec.run_id,
        counted,
    )
    if earlier.model_step is not None and last is not None and (last.model_step or 0) > earlier.model_step:
        logger.warning(
            "The model goes back from step {:,} to {:,}, which was restored.", last.model_step, earlier.model_step
        )
    return True


def _trains_task_of(options: CoordinatorOptions, spec: RunSpec) -> bool:
    try:
        wanted = next_spec(options, spec.run_id, spec, options.given_settings(), time.time())
    except ConfigError:
        return False
    return (wanted.task, wanted.own_model) == (spec.task, spec.own_model)
