from typing import Annotated, Any, Self

from pydantic import Field, StringConstraints, model_validator

from swarmpulse.peers.loop.limits import LimitOptions
from swarmpulse.peers.loop.throttle import ThrottleOptions
from swarmpulse.swarm.network.options import NodeOptions, OwnerId
from swarmpulse.swarm.runtime.options import UserPath

Megabits = Annotated[float, Field(ge=0.01, le=1e6)]


class PeerOptions(ThrottleOptions, LimitOptions, NodeOptions):
    """The keywords of `join`."""

    coordinator: OwnerId | None = Field(None, description="the ID of the only coordinator to obey")
    name: Annotated[str, StringConstraints(max_length=64)] | None = Field(None, description="how others see you")
    volunteer_key: UserPath | None = Field(
        None, description="machines with a copy of this file share a row on the leaderboard; it is made if missing"
    )
    max_upload: Megabits | None = Field(None, description="send at most this many Mbit/s")
    max_download: Megabits | None = Field(None, description="receive at most this many Mbit/s")
    client_mode: bool = Field(False, description="accept no incoming connections, as behind a firewall")
    stock_records: bool = Field(False, description="also write the record that hivemind's stock monitor reads")
    start_over: bool = Field(False, description="train from step 0 if nobody has the weights of an all-reduce run")
    stop_on_nan: bool = True
    dht: Any = None

    @model_validator(mode="after")
    def _joins_something(self) -> Self:
        if self.dht is not None:
            for name in "host_maddrs", "announce_maddrs", "client_mode", "use_auto_relay", "nat_port_map":
                if getattr(self, name):
                    raise ValueError(f"{name} has no effect beside dht. Give it to hivemind.DHT instead")
            if self.invitation is not None:
                raise ValueError(
                    "A DHT of your own cannot enter an invite-only run. Leave out dht, and give initial_peers"
                )
        elif not self.initial_peers:
            raise ValueError("--initial_peers is required. Paste the join line that the coordinator or a peer prints")
        return self
