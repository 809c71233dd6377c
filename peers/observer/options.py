from pydantic import Field

from swarmpulse.swarm.options import NetworkOptions, OwnerId


class ObserverOptions(NetworkOptions):
    coordinator: OwnerId | None = Field(None, description="the ID of the run's coordinator")
