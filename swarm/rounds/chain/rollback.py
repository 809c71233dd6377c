"""Returning a sparse run to an earlier step: one that its chain still has, or one that a checkpoint holds."""

from contextlib import suppress
from pathlib import Path

import safetensors
from safetensors.torch import load_file

from swarmpulse.schemas.chain import ModelInfo
from swarmpulse.schemas.spec import Rollback
from swarmpulse.schemas.stored import (
    ADAPTER_FILE,
    CHAIN_STATE_FILE,
    CHECKPOINT_INFO_FILE,
    WEIGHTS_FILE,
    ChainState,
    CheckpointInfo,
)
from swarmpulse.swarm.protocol.fingerprint import fingerprint
from swarmpulse.swarm.protocol.identity import Identity
from swarmpulse.swarm.rounds.chain.chain import Chain, RootWeights
from swarmpulse.swarm.rounds.chain.files import StepsDamaged, first_kept_step, stored_head
from swarmpulse.swarm.rounds.chain.tensors import join_values
from swarmpulse.swarm.runtime.errors import ConfigError, gist
from swarmpulse.swarm.runtime.files import load_stored
from swarmpulse.swarm.sync.kept_models import CHAIN_FOLDER, KeptModels


def require_kept(state_dir: Path, step: int) -> None:
    """Raise `ConfigError`, with the choices, unless `step` is kept. A damaged chain is left to the coordinator."""
    try:
        head = stored_head(state_dir / CHAIN_FOLDER)
        if head is None or step >= head.step:
            raise ConfigError(f"The run is at step {head.step if head else 0:,}. Name an earlier step.")
        first = first_kept_step(state_dir / CHAIN_FOLDER)
    except StepsDamaged:
        return
    earlier = sorted(each for each in KeptModels(state_dir).resumable() if each < first)
    if step < first and step not in earlier:
        choices = [*map(str, earlier), *([f"{first} to {head.step - 1}"] if first < head.step else [])]
        raise ConfigError(f"Step {step:,} is no longer kept. These are: {', '.join(choices) or 'none'}.")


def roll_back(chain: Chain, state_dir: Path, order: Rollback, signer: Identity, now: float) -> Chain:
    """Carry out a rollback on disk, and return the new chain. If this raises, the old chain is still on disk."""
    folder = state_dir / CHAIN_FOLDER
    renewed = {"rollback": order.revision, "closed_at": now}
    with suppress(StepsDamaged):  # also if no snapshot is that old
        earlier = Chain.load(folder, order.to_step)
        earlier.branch(signer, earlier.link.step.model_copy(update=renewed))
        return earlier
    if (checkpoint := KeptModels(state_dir).resumable().get(order.to_step)) is None:
        raise ConfigError(f"Step {order.to_step:,} is no longer kept.")
    like = chain.link.step.model_copy(update=renewed | {"step": order.to_step})
    return Chain.rooted(folder, signer, like, weights_in(checkpoint, chain.info))


def weights_in(checkpoint: Path, info: ModelInfo) -> RootWeights:
    """Read and verify a checkpoint's weights. Raises `ConfigError` if it is damaged."""
    files = [path for name in (WEIGHTS_FILE, ADAPTER_FILE) if (path := checkpoint / name).exists()]
    try:
        tensors = {name: each for file in files for name, each in load_file(file).items()}
        parameters = [tensors[each.names[0]] for each in info.parameters]
        buffers = [tensors[each.names[0]] for each in info.buffers]
    except (KeyError, safetensors.SafetensorError) as error:
        raise ConfigError(f"{checkpoint} is damaged ({gist(error)}). Choose another step.") from None
    if fingerprint(parameters) != load_stored(checkpoint / CHECKPOINT_INFO_FILE, CheckpointInfo).fingerprint:
        raise ConfigError(f"The weights in {checkpoint} are not those that were saved. Choose another step.")
    state = load_stored(checkpoint / CHAIN_STATE_FILE, ChainState)
    return RootWeights(join_values(parameters), join_values(buffers), state.credit, state.returned)
