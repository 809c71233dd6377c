"""The JSON files in a state folder, and what users put in their own checkpoints."""

from typing import Literal

from swarmpulse.schemas.base import Count, Digest, Message, PeerId, Rate, RunId
from swarmpulse.schemas.chain import Spans, Step

CHECKPOINT_INFO_FILE = "swarmpulse.json"
CHAIN_STATE_FILE = "chain.json"
WEIGHTS_FILE = "model.safetensors"
OPTIMIZER_FILE = "optimizer.safetensors"
RULE_STATE_FILE = "server_optimizer.safetensors"
ADAPTER_FOLDER = "adapter"
ADAPTER_FILE = "adapter_model.safetensors"
ADAPTER_CONFIG_FILE = "adapter_config.json"


class Stored(Message):
    """The base of stored documents. `format` rises when an older swarmpulse could no longer use the file correctly."""

    format: int = 1


class NodeMemory(Stored):
    """The contents of `node.json`: what a node needs to restart with the same identity, addresses and run."""

    identity_path: str | None = None
    host_maddrs: list[str] = []
    announce_maddrs: list[str] = []
    join_line: str | None = None
    """The join line without the run's key, since the dashboard reads this file."""
    run_key: str | None = None
    """The run's key, if this node is a standby or a bootstrap node."""
    initial_peers: list[str] = []
    neighbours: list[str] = []
    owners: dict[RunId, PeerId] = {}
    standby: bool = False
    birthmark: str | None = None
    """The folder's `StateFolder.disk_id` at the last start."""
    edition: Count = 0
    """The database's last published edition. With `birthmark`, it reveals that a backup has been restored."""


class CheckpointInfo(Stored):
    """The metadata that is stored beside the weights in a checkpoint."""

    run_id: RunId
    step: Count
    fingerprint: str
    source: PeerId | None = None
    """The peer from which a coordinator downloaded the weights."""
    names: list[str] | None = None
    """The names of the averaged parameters, in that peer's order."""


class ChainState(Stored):
    """What a sparse run needs, beside a checkpoint's weights, to go back to it."""

    rollback: Count
    credit: dict[PeerId, Count]
    returned: Spans
    description: bytes | None = None
    """A copy of the chain's `ModelInfo`, without which no step could be read."""
    step: Step | None = None
    """A copy of the checkpoint's step. At a run's start and after a rollback, the chain holds no other."""


class TakenUpdate(Stored):
    """The header of a journal entry: how an update went into the open step. The update's bytes follow it."""

    step: Count
    weights: Digest
    """This and `step` identify the head on which the open step builds."""
    counted: Count
    scale: Rate
    returned: Spans
    is_old: bool


class SavedTrainState(Message):
    """A `TrainState` as it goes into a user's checkpoint."""

    format: Literal[1] = 1
    step: Count
    elapsed_time: Rate
    n_seen_tokens: Count
    timed_steps: Count
    eval_loss: float | None = None


class ChainHead(Stored):
    """Where a coordinator's chain of steps stands. All else is found from these blobs."""

    head: Digest
    snapshots: list[Digest]
    """The digests of the kept snapshots, oldest first."""
