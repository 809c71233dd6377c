"""Refusing a task on which every volunteer would fail, before its run is created."""

from loguru import logger

from swarmpulse.peers.coordinator.options import CoordinatorOptions
from swarmpulse.peers.training.data.files import Splits
from swarmpulse.peers.training.models.local_model import refuse_a_folder
from swarmpulse.schemas.task import Task
from swarmpulse.swarm.runtime.errors import ConfigError, HubUnreachable


def check_task(task: Task, options: CoordinatorOptions) -> int | None:
    """Check the task, and return its parameter count if known. A sparse run checks weights and data as it loads."""
    check_paths(task, options)
    if task.model == Task().model and task.data.source != "dataset":
        return None
    import torch

    from swarmpulse.peers.training.data.hub_dataset import HubDataset  # these import transformers
    from swarmpulse.peers.training.memory import main_memory
    from swarmpulse.peers.training.models.blueprint import Blueprint

    try:
        blueprint = Blueprint(task)
        if task.coordinator_steps:
            return blueprint.parameters
        if task.data.source == "dataset":
            HubDataset(task.data)
        if 8 * blueprint.parameters > main_memory():
            logger.warning("The model is too large for this machine, so its weights are not checked.")
        else:
            with torch.random.fork_rng(devices=[]):  # leaves the caller's random state alone
                blueprint.base()
    except HubUnreachable as error:
        if task.coordinator_steps:
            raise
        logger.warning("The task is not checked. Peers may reach the hub although we cannot. {}", error)
        return None
    return blueprint.parameters


def check_paths(task: Task, options: CoordinatorOptions) -> Splits:
    if task.model.name is not None and options.init_from is None:
        refuse_a_folder(task.model.name, options.config_folder)
    if task.data.source == "organiser" and not options.data_files:
        raise ConfigError('source = "organiser" needs task.data.files, such as ["chats/*.jsonl"].')
    return options.splits()
