"""Which of a job's processes this is, as torchrun, Lightning's own launcher or torch.distributed says."""

import os
import sys
from types import ModuleType


def process_group() -> ModuleType | None:
    """`torch.distributed`, if the program has initialised it. Asking does not import torch."""
    distributed = sys.modules.get("torch.distributed")
    return distributed if distributed and distributed.is_available() and distributed.is_initialized() else None


def rank() -> int:
    if distributed := process_group():
        return int(distributed.get_rank())
    return _number("RANK") or _number("LOCAL_RANK") + _number("NODE_RANK") * ("LOCAL_RANK" in os.environ)


def launched_by_lightning() -> bool:
    return "RANK" not in os.environ and _number("LOCAL_RANK") > 0


def world_size() -> int:
    distributed = process_group()
    return int(distributed.get_world_size()) if distributed else _number("WORLD_SIZE") or 1


def _number(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isascii() and text.isdigit() else 0
