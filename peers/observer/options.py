from collections.abc import Mapping
from typing import Any

from pydantic import Field

from swarmpulse.swarm.network.options import NetworkOptions, OwnerId, PeerAddresses
from swarmpulse.swarm.runtime.options import UserPath


class ObserverOptions(NetworkOptions):
    """How to reach a run that is only watched."""

    coordinator: OwnerId | None = Field(None, description="the ID of the run's coordinator")


class OperatorOptions(ObserverOptions):
    """Where a command finds its run: in a state folder here or, given initial peers, on another machine."""

    initial_peers: PeerAddresses = Field([], description="steer from another machine, through these nodes")
    state_dir: UserPath | None = Field(
        None, description="the coordinator's state folder, or that of the operator's key"
    )
    identity_path: UserPath | None = Field(None, description="the operator's key file (default: in the state folder)")

    @staticmethod
    def _is_local(given: Mapping[str, Any]) -> bool:
        return "initial_peers" not in given
