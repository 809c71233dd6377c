"""The only code that imports hivemind, and the only place for its workarounds.

`node.Node` is the handle that the rest of swarmpulse holds. `agent.Agent` is its other end, inside the DHT process.
"""

import gc
import os

# These imports make half a million lasting objects, which the collector would search again and again.
_collecting = gc.isenabled()
gc.disable()
try:
    import torch.multiprocessing

    _strategy = torch.multiprocessing.get_sharing_strategy()
    import hivemind  # noqa: F401
finally:
    if _collecting:
        gc.enable()

# Importing hivemind switches the whole process, the user's data loaders included, to shared memory in named files.
# That starts a manager process which outlives us, and litters /dev/shm after a crash. Descriptors do neither.
if "HIVEMIND_MEMORY_SHARING_STRATEGY" not in os.environ:
    torch.multiprocessing.set_sharing_strategy(_strategy)
