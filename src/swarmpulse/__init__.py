"""swarmpulse: the metrics and control network for collaborative training.

`__init__.pyi` lists the public API. Each name is imported when it is first used, so importing swarmpulse is quick.
"""

import lazy_loader

from swarmpulse.swarm.runtime.version import VERSION

__version__ = VERSION
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
