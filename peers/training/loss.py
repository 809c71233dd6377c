"""The loss of next-token prediction. It is computed here because some models do not shift their labels."""

import torch

from swarmpulse.swarm.sync.sparse.shards import PADDING, Sequences


def summed_losses(
    model: torch.nn.Module, sequences: Sequences, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    """For each sequence, the sum over the tokens that are learnt, and their number.

    Padding comes last, where a causal model does not look, so it needs no mask.
    """
    longest = int((sequences != PADDING).sum(axis=1).max())
    coded = torch.tensor(sequences[:, :longest], device=device).long()
    tokens = torch.where(coded >= 0, coded, ~coded).masked_fill(coded == PADDING, 0)
    labels = torch.nn.functional.pad(coded[:, 1:].masked_fill(coded[:, 1:] < 0, -100), (0, 1), value=-100)
    logits = model(input_ids=tokens, use_cache=False).logits
    losses = torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="none")
    return losses.view(labels.shape).sum(dim=1), (labels >= 0).sum(dim=1)


def training_loss(model: torch.nn.Module, sequences: Sequences, device: torch.device) -> torch.Tensor:
    """Each sequence weighs the same, so a step does not depend on how peers cut it into batches."""
    sums, counts = summed_losses(model, sequences, device)
    return (sums / counts.clamp(min=1)).mean()
