"""For the processes that tests start. Searching PyTorch's objects for cycles takes a fifth of their short lives."""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
