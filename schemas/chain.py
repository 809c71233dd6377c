"""The documents that describe a run's weights. Each is a blob, named by its SHA-256, so any node may pass it on."""

import math
from typing import Annotated, Literal

from pydantic import Field

from swarmpulse.schemas.base import Count, Digest, Message, Positive, Rate, Timestamp, Token
from swarmpulse.schemas.task import OptimizerWish, Task, Word

PART_SIZE = 2**18  # a fifth of a second at 10 Mbit/s, so a report never waits long behind one

# What one update can name. A peer sends what it has before it gets that far.
MAX_SPANS = 1024
MAX_WITNESSES = 2**16

Spans = tuple[tuple[Count, Count], ...]
"""Half-open ranges `[start, end)` of positions in the order in which the coordinator deals sequences."""
Shape = Annotated[list[Count], Field(max_length=16)]


class Payload(Message):
    """A long string of bytes, cut into blobs."""

    size: Count
    parts: list[Digest]

    @property
    def is_well_cut(self) -> bool:
        return len(self.parts) == math.ceil(self.size / PART_SIZE)


class Corpus(Message):
    """The tokenized sequences that a coordinator deals out to peers. They are stored in shards, which are blobs."""

    format: Literal[1] = 1
    sequences: Positive
    per_shard: Positive
    """The number of sequences in each shard but the last."""
    shards: Payload
    """The shards' digests, 32 bytes each."""
    held_out: Payload | None = None
    """The evaluation sequences, as one long shard that is never dealt."""
    longest: Positive
    """The length of the longest sequence, in tokens and without padding."""
    has_chats: bool = False
    end_of_turn: Annotated[str, Field(max_length=256)] | None = None
    """The token that ends the chats' answers, at which the model must stop."""


class Start(Message):
    """The starting point of the task's model and data, which the owner fixed when it made step 0."""

    commit: Word | None = None
    """The model's commit on the hub. It is pinned because branches may move."""
    own_weights: bool = False
    """Whether the starting weights come from the coordinator instead of the hub."""
    corpus: Corpus | None = None

    def pin(self, task: Task) -> Task:
        """The task as it is built: from one commit of the hub, and without weights that would be overwritten."""
        model = task.model
        pinned = {"revision": self.commit or model.revision, "pretrained": model.pretrained and not self.own_weights}
        return task.model_copy(update={"model": model.model_copy(update=pinned)})


class TensorInfo(Message):
    """One tensor of a model, without its values."""

    names: list[str]
    """Its keys in the model's `state_dict`. A tied weight has several."""
    shape: Shape
    dtype: str
    learning_rate: Rate | None = None
    weight_decay: Rate | None = None
    """This and `learning_rate` are set if the optimizer's parameter group gives the tensor its own."""
    rate_factor: Rate = 1.0
    """The ratio of `learning_rate` to the task's at the start, so the schedule and tuning scale all rates alike."""

    @property
    def own_decay(self) -> float | None:
        """The tensor's weight decay, or None if the task's applies. Norms and biases default to 0."""
        return 0.0 if self.weight_decay is None and len(self.shape) <= 1 else self.weight_decay

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class ModelInfo(Message):
    """All that it takes to turn a sparse run's vector of weights into a checkpoint."""

    parameters: list[TensorInfo]
    """The trained tensors, in the vector's order."""
    buffers: list[TensorInfo]
    """The buffers that are sent with each step, such as batch norm's statistics."""
    frozen: list[TensorInfo]
    """The rest of the `state_dict`, which no step changes."""
    frozen_digest: Digest
    constants: Payload
    """A safetensors file with the `frozen` tensors."""
    files: dict[Annotated[str, Field(pattern=r"^[a-z_]{1,64}\.(json|jinja)$")], Payload] = {}
    """The config and tokenizer files, if this is the task's model."""
    task: Digest
    inputs: Digest | None = None
    """A digest of the names, sizes and modification times of the organiser's input files."""
    start: Start | None = None

    @property
    def size(self) -> int:
        return sum(each.size for each in self.parameters)


class Step(Message):
    """One published step, signed by the coordinator that closed it. A chain's first has no parent and no change."""

    instance: Token
    step: Count
    parent: Digest | None = None
    closed_at: Timestamp
    model: Digest
    weights: Digest
    """The digest of the weight vector after this step, as little-endian float32."""
    change: Payload | None = None
    buffers: Payload
    credit: Payload | None = None
    """The samples that each peer has in this step, as JSON. Only coordinators fetch it."""
    returned: Payload | None = None
    """The `Spans` that are in this step or an earlier one, as JSON. Only coordinators fetch it."""
    rollback: Count = 0
    """The revision of the spec that ordered the last rollback, or 0."""


class Snapshot(Message):
    """The whole weight vector at one step."""

    step: Count
    head: Digest
    weights: Payload
    credit: Payload
    """The samples that each peer has in all steps so far."""


class ModelCopy(Message):
    """The weights of an all-reduce run, as a safetensors file."""

    step: Count
    names: list[str] | None = None
    """The tensors' names in the order of the optimizer's parameters, if that is known."""
    file: Payload
    of_task: bool = False


class UpdateInfo(Message):
    """The signed header of a peer's update. The buffers, the witnesses and the encoded sum of gradients follow it."""

    session: Token
    """The coordinator's session, so that an update cannot be replayed to another coordinator, or after a restart."""
    nonce: Token
    """Identifies the update, and stays the same when the update is sent again."""
    base: Digest
    """The digest of the step on whose weights the oldest sample was computed."""
    samples: Positive
    content: Digest
    spans: Annotated[Spans, Field(max_length=MAX_SPANS)] = ()
    """The dealt sequences that the update was computed on."""
    witnesses: Annotated[Count, Field(le=MAX_WITNESSES)] = 0
    """How many witnesses follow the buffers: one for each of the first positions of `spans`."""
    wish: OptimizerWish | None = None
