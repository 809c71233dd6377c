from typing import Annotated, Literal

from pydantic import AfterValidator, ByteSize, Field

from swarmpulse.peers.loop.throttle import Celsius
from swarmpulse.peers.peer.options import PeerOptions
from swarmpulse.swarm.runtime.options import UserPath


def _has_a_unit(size: int) -> int:
    if size < 2**26:
        raise ValueError(f"{size:,} bytes hold no model. Write it with a unit, like 4GB")
    return size


class TrainerOptions(PeerOptions):
    """The flags of `swarmpulse peer`."""

    data: list[UserPath] = Field([], description="files, folders or globs, if the run's task asks for your own data")
    batch_size: Annotated[int, Field(ge=1, le=2**20)] | None = Field(
        None, description="sequences per micro-batch (default: the most that fit and are quick)"
    )
    device: str | None = Field(None, description="such as cuda:1, mps or cpu (default: the best one)")
    precision: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        "auto", description="auto, float32, bfloat16 or float16 (default: mixed where the device supports it)"
    )
    max_gpu_temp: Celsius | None = Field(80.0, description="pause above this many °C (default: 80)")
    max_gpu_memory: Annotated[ByteSize, AfterValidator(_has_a_unit)] | None = Field(
        None, description="hold at most this much of the GPU's memory, like 4GB"
    )
    threads: Annotated[int, Field(ge=1, le=4096)] | None = Field(
        None, description="compute on at most this many CPU threads (default: one for each core)"
    )
