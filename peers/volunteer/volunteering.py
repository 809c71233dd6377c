"""`swarmpulse peer`, from its flags to its exit code."""

import os
from contextlib import ExitStack, closing

from loguru import logger

from swarmpulse.peers.loop.signals import exit_on_second_interrupt, interruptible
from swarmpulse.peers.peer.peer import Peer
from swarmpulse.peers.training.data.files import find_splits
from swarmpulse.peers.training.models.versions import require_transformers_5
from swarmpulse.peers.training.options import TrainerOptions
from swarmpulse.peers.volunteer.live_view import LiveView, is_terminal
from swarmpulse.schemas.text import printable
from swarmpulse.swarm.runtime.errors import ConfigError
from swarmpulse.swarm.runtime.rank import world_size

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS")


def volunteer(options: TrainerOptions) -> int:
    if world_size() > 1:
        raise ConfigError(
            "This command does not run under torchrun. Start it once for each GPU, with --device cuda:0, cuda:1 and so "
            "on. With the same --volunteer_key FILE, they share a row on the leaderboard."
        )
    require_transformers_5()
    splits = find_splits(options.data)
    if others := splits.validation + splits.test:
        logger.info(
            "{:,} files are left alone by the name of their split, such as {}.", len(others), printable(others[0].name)
        )
    options = options.model_copy(update={"data": splits.train})
    with ExitStack() as stack:
        view = stack.enter_context(closing(LiveView())) if is_terminal() else None
        return _train(options, view)


def _train(options: TrainerOptions, view: LiveView | None) -> int:
    if options.threads is not None:  # before the libraries read them
        os.environ.update(dict.fromkeys(_THREAD_VARIABLES, str(options.threads)))
    logger.info("Loading PyTorch.")
    import torch

    from swarmpulse.peers.training.device import cap_gpu_memory, choose_device

    if options.threads is not None:
        torch.set_num_threads(options.threads)
    device = choose_device(options.device)
    if device.type == "cpu":
        options = options.model_copy(update={"max_gpu_temp": None})
    if options.max_gpu_memory is not None:
        cap_gpu_memory(device, options.max_gpu_memory)
    logger.info("Looking for the run.")
    with Peer(options, volunteer=True, gpus=[device.index or 0] if device.type == "cuda" else []) as peer:
        if peer.reason is None and peer.spec is not None:
            if view is not None:
                view.peer = peer
            with interruptible():  # there is nothing to save yet, and a download can take long
                logger.info("Loading transformers, and reading the run's task.")
                from swarmpulse.peers.training.trainer import Trainer

                trainer = Trainer(peer, peer.spec, options, device)
            exit_on_second_interrupt(view.give_back_keyboard if view else lambda: None)
            trainer.run()
    return peer.exit_code
