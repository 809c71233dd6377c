"""The samples, tokens and loss of one optimizer step, from the batches that a framework shows us."""

from collections.abc import Callable, Mapping
from typing import Any

import torch


class StepCounts:
    """Sums stay tensors on their device, so nothing here waits for a GPU."""

    def __init__(self, count_samples: Callable[[Any], int] | None = None) -> None:
        self._count_samples = count_samples or _samples_in
        self.samples = 0
        self.tokens: Any = None
        self._loss: Any = None
        self._weight = 0

    def add_batch(self, batch: object) -> int:
        samples, tokens = self._count_samples(batch) or 0, _tokens_in(batch)
        self.samples += samples
        if tokens is not None:
            self.tokens = tokens if self.tokens is None else self.tokens + tokens
        return samples

    def add_loss(self, loss: Any, weight: int = 0) -> None:
        """Losses with a `weight` are averaged. Those without are parts of one loss, and are summed."""
        part = (loss.detach().float().mean() if isinstance(loss, torch.Tensor) else loss) * (weight or 1)
        self._loss = part if self._loss is None else self._loss + part
        self._weight += weight

    @property
    def loss(self) -> Any:
        return None if self._loss is None else self._loss / (self._weight or 1)


def _samples_in(batch: Any) -> int | None:
    """The length of `input_ids`, or else of the first array or list of texts."""
    if hasattr(batch, "shape"):
        return int(batch.shape[0]) if len(batch.shape) else None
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


def _tokens_in(batch: object) -> Any:
    """Padding does not count. A batch without `input_ids` has no tokens that we know of."""
    if not isinstance(batch, Mapping) or not isinstance(ids := batch.get("input_ids"), torch.Tensor):
        return None
    mask = batch.get("attention_mask")
    return mask.count_nonzero() if isinstance(mask, torch.Tensor) and mask.shape == ids.shape else ids.numel()
