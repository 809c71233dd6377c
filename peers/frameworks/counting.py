"""The samples, tokens and loss of one optimizer step, from the batches that a framework shows us."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

_SAMPLED = [("prompt_ids", "prompt_mask"), ("completion_ids", "completion_mask")]


class StepCounts:
    """Adds up one optimizer step's samples, tokens and loss. Sums stay on their device, so nothing waits for a GPU."""

    def __init__(self, count_samples: Callable[[Any], int] | None = None) -> None:
        self._count_samples = count_samples or _samples_in
        self.samples: Any = 0
        self.tokens: Any = None
        self._loss: Any = None
        self._weight: Any = None

    def add_batch(self, batch: object) -> Any:
        """Count a batch. Returns its number of samples, or 1 if that is unknown."""
        samples = self._count_samples(batch)
        is_known = isinstance(samples, torch.Tensor) or bool(samples)
        tokens = _tokens_in(batch)
        self.samples = self.samples + (samples if is_known else 0)
        if tokens is not None:
            self.tokens = tokens if self.tokens is None else self.tokens + tokens
        return samples if is_known else 1

    def add_loss(self, loss: Any, weight: Any = None) -> None:
        """Losses with a `weight` are averaged. Those without are parts of one loss, and are summed."""
        part = loss.detach().float().mean() if isinstance(loss, torch.Tensor) else loss
        if weight is not None:
            part = part * weight
            self._weight = weight if self._weight is None else self._weight + weight
        self._loss = part if self._loss is None else self._loss + part

    @property
    def loss(self) -> Any:
        return self._loss if self._weight is None else self._loss / self._weight


def _samples_in(batch: Any) -> Any:
    """A batch's number of samples: the length of `input_ids`, or else of the first array or list of texts."""
    if hasattr(batch, "shape"):
        return int(batch.shape[0]) if len(batch.shape) else None
    if isinstance(batch, Mapping) and (packed := _sequences_packed_in(batch)) is not None:
        return packed
    if isinstance(batch, Mapping):
        parts = [batch["input_ids"]] if "input_ids" in batch else list(batch.values())
    elif isinstance(batch, list | tuple):
        if batch and isinstance(batch[0], str):
            return len(batch)
        lengths = {len(part) if isinstance(part, list | tuple) else None for part in batch}
        if len(lengths) == 1 and None not in lengths:
            return lengths.pop()  # columns that were not stacked, such as images and their boxes
        parts = list(batch)
    else:
        parts = list(vars(batch).values()) if hasattr(batch, "__dataclass_fields__") else []
    return next((count for count in map(_samples_in, parts) if count is not None), None)


def _sequences_packed_in(batch: Mapping[str, Any]) -> Any:
    """The number of sequences laid end to end in a padding-free batch, or None if no key marks where they begin."""
    ids = batch.get("input_ids")
    if not isinstance(ids, torch.Tensor) or ids.dim() != 2:
        return None
    if isinstance(bounds := batch.get("cu_seq_lens_q"), torch.Tensor):
        return bounds.numel() - 1
    if isinstance(positions := batch.get("position_ids"), torch.Tensor) and positions.shape == ids.shape:
        restarts = positions[:, 1:] <= positions[:, :-1]
        restarts &= (~restarts).flip(1).cumsum(1).flip(1) > 0  # positions never rise in trailing padding
        if isinstance(mask := batch.get("attention_mask"), torch.Tensor) and mask.shape == ids.shape:
            restarts &= (mask[:, 1:] != 0) & (mask[:, :-1] != 0)
        return len(ids) + restarts.count_nonzero()
    if isinstance(numbers := batch.get("seq_idx"), torch.Tensor) and numbers.shape == ids.shape:
        return len(ids) + (numbers[:, 1:] > numbers[:, :-1]).count_nonzero()
    return None


def _tokens_in(batch: object) -> Any:
    """The non-padding tokens in `input_ids`, or else in trl's prompts and completions. None if there are neither."""
    if not isinstance(batch, Mapping):
        return None
    parts = [("input_ids", "attention_mask")] if "input_ids" in batch else _SAMPLED
    counts = [_unmasked(batch[ids], batch.get(mask)) for ids, mask in parts if torch.is_tensor(batch.get(ids))]
    return sum(counts[1:], counts[0]) if counts else None


def _unmasked(ids: torch.Tensor, mask: object) -> Any:
    return mask.count_nonzero() if isinstance(mask, torch.Tensor) and mask.shape == ids.shape else ids.numel()
