"""From a run's task to the keywords of hivemind.Optimizer."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from hivemind.compression import Float16Compression, NoCompression
from hivemind.optim.grad_averager import GradientAverager

from swarmpulse.schemas.task import Task
from swarmpulse.swarm.allreduce.peer.averagers import float32_gradient_averager
from swarmpulse.swarm.allreduce.peer.quantization import Uniform8Bit

_COMPRESSIONS = {"none": NoCompression, "float16": Float16Compression, "uniform8bit": Uniform8Bit}


def settings_for(task: Task, overrides: Mapping[str, Any], signing_key: object) -> dict[str, Any]:
    """The optimizer's keywords. The shorter waits scale with `matchmaking_time`, and are hivemind's at its default."""
    settings = {
        "target_batch_size": task.target_batch_size,
        "grad_compression": _COMPRESSIONS[task.compression](),
        "offload_optimizer": True,
        "delay_state_averaging": False,  # so that the weights are final when `step` returns
        **task.timing.model_dump(),
        **overrides,
    }
    matchmaking = settings["matchmaking_time"]
    timeout = settings["averaging_timeout"]
    settings.setdefault("next_chunk_timeout", max(matchmaking, min(15, timeout / 2)))
    settings["averager_opts"] = {"request_timeout": min(3, matchmaking / 2), **settings.get("averager_opts", {})}
    if not settings.get("use_local_updates"):  # hivemind gives `averager_opts` to the state averager only
        request_timeout = settings["averager_opts"]["request_timeout"]
        factory = float32_gradient_averager if settings["offload_optimizer"] else GradientAverager
        settings.setdefault("grad_averager_factory", partial(factory, request_timeout=request_timeout))
    settings["tracker_opts"] = {
        "private_key": signing_key,
        "min_refresh_period": min(0.5, matchmaking / 10),
        "default_refresh_period": min(3, matchmaking / 2),
        "max_refresh_period": min(10, matchmaking * 2 / 3),
        "metadata_expiration": max(10, min(60, 2 * timeout)),
        **settings.get("tracker_opts", {}),
    }
    return settings
