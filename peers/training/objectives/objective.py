"""The protocol of training objectives. Only an objective looks inside a sample; other code counts and passes them."""

from collections.abc import Sequence
from typing import Protocol

import torch
from transformers import PreTrainedTokenizerFast

from swarmpulse.peers.training.data.encoding import Encoder
from swarmpulse.peers.training.data.findings import Findings
from swarmpulse.swarm.sync.weight_sync import Sample


class Objective(Protocol):
    """A training objective: how documents become samples, and the loss on those. Its constructor takes a `Task`."""

    def encoder(self, tokenizer: PreTrainedTokenizerFast, vocabulary: int, findings: Findings) -> Encoder:
        """The encoder that turns the task's documents into samples, and packs those into shards."""

    def unpack(self, shard: bytes) -> Sequence[Sample]:
        """The samples in a shard. Raises `SwarmpulseError` for bytes that this objective's encoder did not pack."""

    def count_tokens(self, batch: Sequence[Sample]) -> int: ...

    def loss(self, model: torch.nn.Module, batch: Sequence[Sample], device: torch.device) -> torch.Tensor:
        """The mean of the samples' own losses, so that a step does not depend on how peers cut it into batches.

        A spot check recomputes it for one sample, and compares the gradient at the model's input.
        """

    def held_out_loss(self, model: torch.nn.Module, samples: Sequence[Sample], device: torch.device) -> float: ...
