from typing import Annotated, Literal

from pydantic import Field

from swarmpulse.peers.guards.comfort import Celsius
from swarmpulse.peers.peer.options import PeerOptions
from swarmpulse.swarm.options import UserPath


class TrainerOptions(PeerOptions):
    data: list[UserPath] = Field([], description="text or JSON Lines files, if the run's task asks for your own")
    batch_size: Annotated[int, Field(ge=1, le=2**20)] = Field(8, description="sequences per micro-batch (default: 8)")
    device: str | None = Field(None, description="such as cuda:1, mps or cpu (default: the best one)")
    precision: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        "auto", description="auto, float32, bfloat16 or float16 (default: mixed where the device supports it)"
    )
    max_gpu_temp: Celsius | None = Field(80.0, description="pause above this many °C (default: 80)")
