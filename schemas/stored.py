"""The JSON files in a state folder, and what users put in their own checkpoints."""

from typing import Literal

from swarmpulse.schemas.base import Count, Message, PeerId, Rate, RunId

CHECKPOINT_INFO_FILE = "swarmpulse.json"


class Stored(Message):
    """`format` rises when an older swarmpulse could no longer use the file correctly."""

    format: int = 1


class Memory(Stored):
    """What a node needs to come back as itself."""

    identity_path: str | None = None
    host_maddrs: list[str] = []
    announce_maddrs: list[str] = []
    join_line: str | None = None
    initial_peers: list[str] = []
    neighbours: list[str] = []
    owners: dict[RunId, PeerId] = {}
    standby: bool = False


class CheckpointInfo(Stored):
    run_id: RunId
    step: Count
    fingerprint: str
    source: PeerId | None = None
    """The peer from which a coordinator downloaded it."""


class SavedTrainState(Message):
    format: Literal[1] = 1
    step: Count
    elapsed_time: Rate
    n_seen_tokens: Count
    timed_steps: Count
    eval_loss: float | None = None
