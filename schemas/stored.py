"""The JSON files in a state folder, and what users put in their own checkpoints."""

from typing import Literal

from swarmpulse.schemas.base import Count, Digest, Message, PeerId, Rate, RunId
from swarmpulse.schemas.chain import Spans

CHECKPOINT_INFO_FILE = "swarmpulse.json"
CHAIN_STATE_FILE = "chain.json"
WEIGHTS_FILE = "model.safetensors"
OPTIMIZER_FILE = "optimizer.safetensors"
RULE_STATE_FILE = "server_optimizer.safetensors"
ADAPTER_FOLDER = "adapter"
ADAPTER_FILE = "adapter_model.safetensors"
ADAPTER_CONFIG_FILE = "adapter_config.json"


class Stored(Message):
    """`format` rises when an older swarmpulse could no longer use the file correctly."""

    format: int = 1


class Memory(Stored):
    """What a node needs to come back as itself."""

    identity_path: str | None = None
    host_maddrs: list[str] = []
    announce_maddrs: list[str] = []
    join_line: str | None = None
    """Without the run's key, since the dashboard reads it."""
    run_key: str | None = None
    """Of a standby or a bootstrap node."""
    initial_peers: list[str] = []
    neighbours: list[str] = []
    owners: dict[RunId, PeerId] = {}
    standby: bool = False
    birthmark: str | None = None
    edition: Count = 0
    """The last of the database's that was published. With `birthmark`, it shows that a backup has been restored."""


class CheckpointInfo(Stored):
    """What lies beside the weights in a checkpoint."""

    run_id: RunId
    step: Count
    fingerprint: str
    source: PeerId | None = None
    """The peer from which a coordinator downloaded it."""
    names: list[str] | None = None
    """The averaged parameters, in that peer's order."""


class ChainState(Stored):
    """What a sparse run needs, beside a checkpoint's weights, to go back to it."""

    rollback: Count
    credit: dict[PeerId, Count]
    returned: Spans
    description: bytes | None = None
    """A copy of the chain's `ModelInfo`, without which no step could be read."""


class TakenUpdate(Stored):
    """How an update has gone into the open step. The update follows it."""

    step: Count
    weights: Digest
    """Both are those of the head that the open step follows."""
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
    """Oldest first."""
