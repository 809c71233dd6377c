"""swarmpulse: the metrics and control network for collaborative training.

The names in `__all__` are the public API. Each is imported when it is first used, so importing swarmpulse is quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from swarmpulse.peers.coordinator.coordinate import coordinate
    from swarmpulse.peers.coordinator.coordinator import Coordinator
    from swarmpulse.peers.peer.join import join
    from swarmpulse.peers.peer.peer import Peer
    from swarmpulse.schemas.report import LocalMetrics
    from swarmpulse.schemas.status import PeerStatus, RunStatus
    from swarmpulse.swarm.errors import ConfigError, JoinError, SwarmpulseError

_HOMES = {
    "peers.coordinator.coordinate": ["coordinate"],
    "peers.coordinator.coordinator": ["Coordinator"],
    "peers.peer.join": ["join"],
    "peers.peer.peer": ["Peer"],
    "schemas.report": ["LocalMetrics"],
    "schemas.status": ["PeerStatus", "RunStatus"],
    "swarm.errors": ["ConfigError", "JoinError", "SwarmpulseError"],
}

__all__ = [
    "ConfigError",
    "Coordinator",
    "JoinError",
    "LocalMetrics",
    "Peer",
    "PeerStatus",
    "RunStatus",
    "SwarmpulseError",
    "coordinate",
    "join",
]


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
