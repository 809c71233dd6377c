from typing import Annotated

from pydantic import Field

from swarmpulse.peers.peer.options import PeerOptions
from swarmpulse.swarm.options import UserPath


class TrainerOptions(PeerOptions):
    data: list[UserPath] = Field([], description="text or JSON Lines files, if the run's task asks for your own")
    batch_size: Annotated[int, Field(ge=1, le=2**20)] = Field(8, description="sequences per micro-batch (default: 8)")
    device: str | None = Field(None, description="such as cuda:1, mps or cpu (default: the best one)")
