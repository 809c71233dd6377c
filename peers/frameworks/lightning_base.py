"""A base class that both `lightning` and `pytorch_lightning` accept as their own Callback. Neither is required."""

import importlib
import importlib.util
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:

    class AnyLightningCallback: ...

else:
    _packages = ["lightning.pytorch"] if importlib.util.find_spec("lightning") else []
    if "pytorch_lightning" in sys.modules or (not _packages and importlib.util.find_spec("pytorch_lightning")):
        _packages.append("pytorch_lightning")

    class AnyLightningCallback(*(importlib.import_module(name).Callback for name in _packages)): ...
