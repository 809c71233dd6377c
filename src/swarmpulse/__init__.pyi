from .peers.coordinator.coordinate import coordinate
from .peers.coordinator.coordinator import Coordinator
from .peers.frameworks.guard_callbacks import (
    TemperatureSlowdownCallback,
    TerminateOnNaNCallback,
    TimeoutTerminateCallback,
)
from .peers.frameworks.lightning_hooks import LightningCallback
from .peers.frameworks.timing import TimeCallback
from .peers.frameworks.trainer_hooks import TransformersCallback
from .peers.loop.seeding import set_random_seed
from .peers.loop.train_state import TrainState
from .peers.peer.peer import Peer, join
from .schemas.report import LocalMetrics
from .schemas.status import PeerStatus, RunStatus
from .swarm.dht.stock import log_visible_maddrs, make_validators
from .swarm.runtime.closing import logged_closing
from .swarm.runtime.errors import ConfigError, JoinError, SwarmpulseError
from .swarm.runtime.logs import setup_logging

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

__version__: str
