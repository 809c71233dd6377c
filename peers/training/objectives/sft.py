"""Next-token prediction, on plain text and on the answers in chats."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedTokenizerFast

from swarmpulse.peers.training.data.findings import Findings
from swarmpulse.peers.training.objectives.token_rows import PADDING, Row, RowEncoder, unpack_rows
from swarmpulse.schemas.task import Task

_EVALUATED_AT_ONCE = 512  # tokens


class NextToken:
    """The next-token `Objective`. It computes the loss itself, because some models do not shift their labels."""

    def __init__(self, task: Task) -> None:
        self._length = task.sequence_length

    def encoder(self, tokenizer: PreTrainedTokenizerFast, vocabulary: int, findings: Findings) -> RowEncoder:
        return RowEncoder(tokenizer, self._length, vocabulary, findings)

    def unpack(self, shard: bytes) -> list[Row]:
        return unpack_rows(shard, self._length)

    def count_tokens(self, batch: Sequence[Row]) -> int:
        return int((np.asarray(batch) != PADDING).sum())

    def loss(self, model: Any, batch: Sequence[Row], device: torch.device) -> torch.Tensor:
        """The mean of each sequence's mean cross-entropy. A mixture of experts adds its load-balancing loss.

        That term enters only the gradient, so that the value can be compared with the held-out loss.
        """
        coded = _on_device(batch, device)
        config = model.config.get_text_config(decoder=True)
        weight = getattr(config, "router_aux_loss_coef", 0) if hasattr(config, "num_experts_per_tok") else 0
        output = _forward(model, coded, **{"output_router_logits": True} if weight else {})
        sums, counts = _cross_entropies(output.logits, coded)
        loss = (sums / counts.clamp(min=1)).mean()
        if not weight or not getattr(output, "router_logits", None):
            return loss
        imbalance = _imbalance(output.router_logits, config.num_experts_per_tok, coded != PADDING).mean()
        total: torch.Tensor = loss + weight * (imbalance - imbalance.detach())
        return total

    def held_out_loss(self, model: torch.nn.Module, samples: Sequence[Row], device: torch.device) -> float:
        """The mean cross-entropy over all target tokens."""
        rows = sorted(samples, key=lambda row: int((row != PADDING).sum()))  # so that batches need little padding
        size = max(1, _EVALUATED_AT_ONCE // self._length)
        total = tokens = 0.0
        for start in range(0, len(rows), size):
            coded = _on_device(rows[start : start + size], device)
            sums, counts = _cross_entropies(_forward(model, coded).logits, coded)
            total += float(sums.sum())
            tokens += float(counts.sum())
        return total / tokens


def _on_device(batch: Sequence[Row], device: torch.device) -> torch.Tensor:
    rows = np.asarray(batch)
    longest = int((rows != PADDING).sum(axis=1).max())
    return torch.tensor(rows[:, :longest], device=device).long()


def _forward(model: torch.nn.Module, coded: torch.Tensor, **options: bool) -> Any:
    """Runs the model on token rows. It needs no mask: padding comes last, where a causal model does not look."""
    tokens = torch.where(coded >= 0, coded, ~coded).masked_fill(coded == PADDING, 0)
    return model(input_ids=tokens, use_cache=False, **options)


def _cross_entropies(logits: torch.Tensor, coded: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    labels = torch.nn.functional.pad(coded[:, 1:].masked_fill(coded[:, 1:] < 0, -100), (0, 1), value=-100)
    losses = torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="none")
    return losses.view(labels.shape).sum(dim=1), (labels >= 0).sum(dim=1)


def _imbalance(router_logits: tuple[torch.Tensor, ...], chosen: int, is_token: torch.Tensor) -> torch.Tensor:
    """The Switch Transformer's load-balancing loss, as in transformers, but per sequence and without padding."""
    shares = is_token[..., None] / (len(router_logits) * is_token.sum(dim=1)[:, None, None])
    routed = wanted = torch.zeros((), device=is_token.device)
    for logits in router_logits:
        probabilities = logits.float().softmax(dim=-1).view(*is_token.shape, -1)
        is_routed = torch.zeros_like(probabilities).scatter(2, probabilities.topk(chosen).indices, 1.0)
        routed = routed + (is_routed * shares).sum(dim=1)
        wanted = wanted + (probabilities * shares).sum(dim=1)
    return (routed * wanted).sum(dim=1) * wanted.shape[1]
