"""Returning a sparse run to an earlier step: one that its chain still has, or one that a checkpoint holds."""

from collections import Counter
from pathlib import Path

import safetensors
import torch
from safetensors.torch import load_file

from swarmpulse.peers.coordinator.store.kept_models import CHAIN_FOLDER, KeptModels
from swarmpulse.schemas.spec import Rollback
from swarmpulse.schemas.stored import CHAIN_STATE_FILE, CHECKPOINT_INFO_FILE, ChainState, CheckpointInfo
from swarmpulse.swarm.protocol.fingerprint import fingerprint
from swarmpulse.swarm.protocol.identity import Identity
from swarmpulse.swarm.runtime.errors import ConfigError, gist
from swarmpulse.swarm.runtime.files import load_stored
from swarmpulse.swarm.sync.sparse.chain import Chain, first_kept_step, put_spans, stored_head
from swarmpulse.swarm.sync.sparse.tensors import as_bytes, digest_of_values, join_values


def require_kept(state_dir: Path, step: int) -> None:
    """Raises `ConfigError`, which lists the steps that would do."""
    head = stored_head(state_dir / CHAIN_FOLDER)
    if head is None or step >= head.step:
        raise ConfigError(f"The run is at step {head.step if head else 0:,}. Name an earlier step.")
    first = first_kept_step(state_dir / CHAIN_FOLDER)
    earlier = sorted(each for each in KeptModels(state_dir).resumable() if each < first)
    if step < first and step not in earlier:
        choices = [*map(str, earlier), *([f"{first} to {head.step - 1}"] if first < head.step else [])]
        raise ConfigError(f"Step {step:,} is no longer kept. These are: {', '.join(choices) or 'none'}.")


def roll_back(chain: Chain, state_dir: Path, order: Rollback, signer: Identity, now: float) -> Chain:
    """The chain that replaces `chain`, and is on disk. If it raises, the old one still is."""
    folder = state_dir / CHAIN_FOLDER
    renewed = {"rollback": order.revision, "closed_at": now}
    if order.to_step >= first_kept_step(folder):
        earlier = Chain.load(folder, order.to_step)
        earlier.branch(signer, earlier.link.step.model_copy(update=renewed))
        return earlier
    if (checkpoint := KeptModels(state_dir).resumable().get(order.to_step)) is None:
        raise ConfigError(f"Step {order.to_step:,} is no longer kept.")
    vector, buffers = _read_weights(checkpoint, chain)
    state = load_stored(checkpoint / CHAIN_STATE_FILE, ChainState)
    root = {
        "step": order.to_step,
        "weights": digest_of_values([vector]),
        "buffers": chain.store.put_payload(as_bytes(buffers)),
        "returned": put_spans(chain.store, state.returned),
        **dict.fromkeys(["parent", "change", "credit"]),
    }
    earlier = Chain(folder, chain.link, vector, Counter(state.credit))
    earlier.branch(signer, chain.link.step.model_copy(update=root | renewed))
    return earlier


def _read_weights(checkpoint: Path, chain: Chain) -> tuple[torch.Tensor, torch.Tensor]:
    try:
        tensors = {name: each for file in checkpoint.glob("*.safetensors") for name, each in load_file(file).items()}
        parameters = [tensors[each.names[0]] for each in chain.info.parameters]
        buffers = [tensors[each.names[0]] for each in chain.info.buffers]
    except (KeyError, safetensors.SafetensorError) as error:
        raise ConfigError(f"{checkpoint} is damaged ({gist(error)}). Choose another step.") from None
    if fingerprint(parameters) != load_stored(checkpoint / CHECKPOINT_INFO_FILE, CheckpointInfo).fingerprint:
        raise ConfigError(f"The weights in {checkpoint} are not those that were saved. Choose another step.")
    return join_values(parameters), join_values(buffers)
