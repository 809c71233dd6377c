"""The only code that imports hivemind, and the only place for its workarounds.

`node.Node` is the handle that the rest of swarmpulse holds. `agent.Agent` is its other end, inside the DHT process.
"""

import os
import warnings
from contextlib import AbstractContextManager, nullcontext
from unittest.mock import patch

import torch.multiprocessing


def _torchscript() -> AbstractContextManager[object]:
    """hivemind compiles two functions at import, with a decorator that PyTorch 2.16 lacks. Both work uncompiled."""
    if hasattr(torch.jit, "script"):
        return nullcontext()
    return patch.object(torch.jit, "script", lambda function: function, create=True)


# Importing hivemind switches the whole process, the user's data loaders included, to shared memory in named files.
# That starts a manager process which outlives us, and litters /dev/shm after a crash. Descriptors do neither.
_strategy = torch.multiprocessing.get_sharing_strategy()
with warnings.catch_warnings(), _torchscript():
    warnings.filterwarnings("ignore", "`torch.jit.script` is deprecated")
    import hivemind.utils.math  # noqa: F401  (its PowerSGD would import that later)

if "HIVEMIND_MEMORY_SHARING_STRATEGY" not in os.environ:
    torch.multiprocessing.set_sharing_strategy(_strategy)
