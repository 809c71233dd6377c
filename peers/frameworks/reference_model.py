"""Gives all peers the same reference model under trl's DPO, KTO and GRPO trainers.

Those copy the reference from the model when they are built, and by then a latecomer's holds the swarm's weights.
"""

from collections.abc import Mapping
from typing import Any

import torch

from swarmpulse.swarm.runtime.errors import ConfigError


@torch.no_grad()
def share_reference(trainer: Any, first_adapters: Mapping[str, torch.Tensor], step: int) -> None:
    """Reset the trainer's reference to the model as the script built it, or raise `ConfigError`."""
    args = trainer.args
    if getattr(args, "sync_ref_model", False):
        raise ConfigError(
            "sync_ref_model moves the reference at this peer's own pace, so each peer would optimise another "
            "objective. Leave it out."
        )
    if getattr(args, "precompute_ref_log_probs", False) and step:
        raise ConfigError(
            f"precompute_ref_log_probs has taken the swarm's weights of step {step:,} for the reference, so this peer "
            "would optimise another objective than the others. Leave it out."
        )
    if step and (own := getattr(trainer, "ref_model", None)) is not None and _is_copy_of(own, trainer.model):
        raise ConfigError(
            f"The reference model is a copy of the swarm's weights of step {step:,}, so this peer would optimise "
            "another objective than the others. Make ref_model before peer.optimizer()."
        )
    parameters = dict(trainer.model.named_parameters())
    for name, first in first_adapters.items():
        if (reference := parameters.get(name.replace(".default.", ".ref."))) is not None:
            reference.copy_(first)


def _is_copy_of(reference: torch.nn.Module, model: torch.nn.Module) -> bool:
    theirs = dict(reference.named_parameters())
    trained = [(name, each) for name, each in model.named_parameters() if each.requires_grad]
    return all(name in theirs and torch.equal(theirs[name].to(each), each) for name, each in trained)
