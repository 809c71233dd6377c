from typing import Annotated, Self

from pydantic import Field, StringConstraints, model_validator

from swarmpulse.swarm.options import NodeOptions, OwnerId


class PeerOptions(NodeOptions):
    coordinator: OwnerId | None = Field(None, description="the ID of the only coordinator to obey")
    name: Annotated[str, StringConstraints(max_length=64)] | None = Field(None, description="how others see you")
    client_mode: bool = Field(False, description="accept no incoming connections, as behind a firewall")

    @model_validator(mode="after")
    def _joins_something(self) -> Self:
        if not self.initial_peers:
            raise ValueError("--initial_peers is required. Paste the join line that the coordinator or a peer prints")
        return self
