"""swarmpulse: the metrics and control network for collaborative training.

The names in `__all__` are the public API. Each is imported when it is first used, so importing swarmpulse is quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from swarmpulse.swarm.version import VERSION

__version__ = VERSION

if TYPE_CHECKING:
    from swarmpulse.peers.coordinator.coordinate import coordinate
    from swarmpulse.peers.coordinator.coordinator import Coordinator
    from swarmpulse.peers.frameworks.guard_callbacks import (
        TemperatureSlowdownCallback,
        TerminateOnNaNCallback,
        TimeoutTerminateCallback,
    )
    from swarmpulse.peers.frameworks.lightning_hooks import LightningCallback
    from swarmpulse.peers.frameworks.timing import TimeCallback
    from swarmpulse.peers.frameworks.trainer_hooks import TransformersCallback
    from swarmpulse.peers.guards.seeding import set_random_seed
    from swarmpulse.peers.guards.train_state import TrainState
    from swarmpulse.peers.peer.join import join
    from swarmpulse.peers.peer.peer import Peer
    from swarmpulse.schemas.report import LocalMetrics
    from swarmpulse.schemas.status import PeerStatus, RunStatus
    from swarmpulse.swarm.closing import logged_closing
    from swarmpulse.swarm.errors import ConfigError, JoinError, SwarmpulseError
    from swarmpulse.swarm.hive.stock import log_visible_maddrs, make_validators
    from swarmpulse.swarm.logs import setup_logging

_HOMES = {
    "peers.coordinator.coordinate": ["coordinate"],
    "peers.coordinator.coordinator": ["Coordinator"],
    "peers.frameworks.guard_callbacks": [
        "TemperatureSlowdownCallback",
        "TerminateOnNaNCallback",
        "TimeoutTerminateCallback",
    ],
    "peers.frameworks.lightning_hooks": ["LightningCallback"],
    "peers.frameworks.timing": ["TimeCallback"],
    "peers.frameworks.trainer_hooks": ["TransformersCallback"],
    "peers.guards.seeding": ["set_random_seed"],
    "peers.guards.train_state": ["TrainState"],
    "peers.peer.join": ["join"],
    "peers.peer.peer": ["Peer"],
    "schemas.report": ["LocalMetrics"],
    "schemas.status": ["PeerStatus", "RunStatus"],
    "swarm.errors": ["ConfigError", "JoinError", "SwarmpulseError"],
    "swarm.closing": ["logged_closing"],
    "swarm.hive.stock": ["log_visible_maddrs", "make_validators"],
    "swarm.logs": ["setup_logging"],
}

__all__ = [
    "ConfigError",
    "Coordinator",
    "JoinError",
    "LightningCallback",
    "LocalMetrics",
    "Peer",
    "PeerStatus",
    "RunStatus",
    "SwarmpulseError",
    "TemperatureSlowdownCallback",
    "TerminateOnNaNCallback",
    "TimeCallback",
    "TimeoutTerminateCallback",
    "TrainState",
    "TransformersCallback",
    "coordinate",
    "join",
    "log_visible_maddrs",
    "logged_closing",
    "make_validators",
    "set_random_seed",
    "setup_logging",
]


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
