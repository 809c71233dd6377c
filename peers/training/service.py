"""The child's side of a subprocess in which a coordinator runs the task's model. `ModelProcess` is the parent's."""

import os
import pickle
import queue
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from swarmpulse.peers.training.device import choose_device, choose_precision
from swarmpulse.peers.training.memory import base_dtype
from swarmpulse.peers.training.models.blueprint import Blueprint
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.swarm.runtime.errors import gist

_NICENESS = 5


def task_model(spec: RunSpec, device_name: str) -> torch.nn.Module:
    task = spec.pinned_task
    device = choose_device(device_name)
    dtype = getattr(torch, choose_precision(device, "auto", frozen_base=True))
    blueprint = Blueprint(task)
    return blueprint.with_adapters(blueprint.base(base_dtype(task.model, dtype))).to(device).eval()


def serve(start: Callable[..., Callable[..., object]]) -> None:
    """Passes the first request to `start`, and later ones to the function it returns. An error is sent as a string."""
    os.nice(_NICENESS)
    answers = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # keeps what libraries print out of the answers
    requests: queue.Queue[Any] = queue.Queue()
    threading.Thread(target=_listen, args=(requests,), daemon=True).start()
    try:
        answer = start(*requests.get())
        for request in iter(requests.get, None):
            pickle.dump(answer(*request), answers)
    except Exception as error:  # the coordinator reports it and carries on
        pickle.dump(gist(error), answers)
        threading.Event().wait()  # stay alive until stdin closes, so that the error is read


def _listen(requests: "queue.Queue[Any]") -> None:
    """Queues requests from stdin, and exits at once when it closes, as it does if the coordinator is killed."""
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            requests.put(pickle.load(sys.stdin.buffer))
    os._exit(0)
