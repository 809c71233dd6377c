"""The only code that imports hivemind, and the only place for its workarounds.

`node.Node` is the handle that the rest of swarmpulse holds. `agent.Agent` is its other end, inside the DHT process.
"""

import os
import warnings

import torch.multiprocessing

# Importing hivemind switches the whole process, the user's data loaders included, to shared memory in named files.
# That starts a manager process which outlives us, and litters /dev/shm after a crash. Descriptors do neither.
_strategy = torch.multiprocessing.get_sharing_strategy()
with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "`torch.jit.script` is deprecated")  # hivemind calls it at import
    import hivemind  # noqa: F401

if "HIVEMIND_MEMORY_SHARING_STRATEGY" not in os.environ:
    torch.multiprocessing.set_sharing_strategy(_strategy)
