"""What becomes of a script's `TrainingArguments` when its optimizer is the swarm's."""

from typing import TYPE_CHECKING, Any

from loguru import logger

from swarmpulse.schemas.spec import RunSpec
from swarmpulse.schemas.task import SETTINGS, OptimizerChoice

if TYPE_CHECKING:
    from swarmpulse.swarm.sync.weight_sync import WeightSync

_OF_THE_SCHEDULE = ("lr_scheduler_type", "warmup_steps", "warmup_ratio")


def propose_arguments(args: Any, sync: "WeightSync", spec: RunSpec | None) -> None:
    """Propose the script's rate and decay to the run. Warn that its schedule, which counts local steps, is ignored."""
    settings: dict[str, float] = {name: getattr(args, name) for name in SETTINGS}
    sync.propose(settings, [name for name in settings if _is_default(args, name)])
    run = spec.optimizer if spec else OptimizerChoice()
    for name in _OF_THE_SCHEDULE:
        if getattr(args, name, None) and not _is_default(args, name):
            logger.warning(
                "This script sets {}={}, which has no effect: the rate follows the run's steps. The run's "
                "task.optimizer has the schedule {} and {} warmup_steps.",
                name,
                getattr(getattr(args, name), "value", getattr(args, name)),
                run.schedule,
                run.warmup_steps,
            )


def seed_apart(trainer: Any, seed: int) -> None:
    """Give this peer its own data seed. With Trainer's default, all peers would compute the same batches."""
    args = trainer.args
    if args.data_seed is None and args.seed != seed:
        args.data_seed = trainer.accelerator.dataloader_config.data_seed = seed
        logger.info("The script sets no data_seed, so this peer takes its own, {}, for the order of its data.", seed)
    if hasattr(args, "num_generations") and _is_default(args, "seed"):  # trl samples with `seed`, not `data_seed`
        args.seed = seed
        logger.info("The script sets no seed, so this peer samples with its own, {}.", seed)


def _is_default(args: Any, name: str) -> bool:
    return bool(getattr(args, name) == getattr(type(args), name))
