"""How updates and steps are compressed. `codec.py` has the protocol, and each other file one implementation."""

from collections.abc import Sequence

from swarmpulse.schemas.chain import TensorInfo
from swarmpulse.swarm.rounds.codecs.codec import Codec
from swarmpulse.swarm.rounds.codecs.top_k import TopK


def update_codec(tensors: Sequence[TensorInfo]) -> Codec:
    """The codec for the gradients that a peer sends to the coordinator."""
    return TopK(tensors, keep_one_in=32)


def step_codec(tensors: Sequence[TensorInfo]) -> Codec:
    """The codec for the weight changes that the coordinator publishes. Stored steps are in this encoding."""
    return TopK(tensors, keep_one_in=8)
