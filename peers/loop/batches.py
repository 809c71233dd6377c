"""The numbers handed to `report`, some of which may still be on their way from a GPU."""

import math
from dataclasses import dataclass
from typing import Any

from swarmpulse.schemas.base import MAX_COUNT


@dataclass(slots=True)
class Batch:
    """One batch's numbers. GPU tensors are copied asynchronously and read on arrival, so training never waits."""

    step: int
    loss: Any
    samples: Any
    tokens: Any
    at: float
    scaled: bool
    copies: list[Any]

    @classmethod
    def capture(
        cls, step: object, loss: object, samples: object, tokens: object, now: float, scaled: bool = False
    ) -> "Batch":
        copies: list[Any] = []
        return cls(
            _count("step", step),
            _capture("loss", loss, copies),
            _count("samples", samples) if _on_host(samples) else _capture("samples", samples, copies),
            _count("tokens", tokens) if tokens is not None and _on_host(tokens) else _capture("tokens", tokens, copies),
            now,
            scaled,
            copies,
        )

    def arrived(self) -> bool:
        return all(copy.query() for copy in self.copies)

    def wait(self) -> None:
        for copy in self.copies:
            copy.synchronize()

    def read(self) -> tuple[float | None, int, int | None]:
        """Loss, samples and tokens."""
        loss = None if self.loss is None else float(self.loss)
        return loss, _clamp(self.samples), None if self.tokens is None else _clamp(self.tokens)


def _on_host(value: Any) -> bool:
    return bool(getattr(value, "is_cpu", True))


def _capture(name: str, value: Any, copies: list[Any]) -> Any:
    if value is None or type(value) is float:
        return value
    is_tensor = hasattr(value, "detach")
    if is_tensor and value.numel() != 1:
        raise ValueError(f"{name} must be one number, but has shape {tuple(value.shape)}. Pass its .mean() or .sum().")
    if _on_host(value):
        try:
            return float(value.detach() if is_tensor else value)
        except (TypeError, ValueError):
            raise TypeError(f"{name} must be a number or a tensor, not {value!r:.80}") from None
    import torch  # already loaded, since `value` is a tensor

    on_its_way = value.detach().to("cpu", non_blocking=True)
    copies.append(torch.accelerator.current_stream(value.device).record_event())
    return on_its_way


def _count(name: str, value: Any) -> int:
    try:
        if 0 <= value <= MAX_COUNT and value == int(value):
            return int(value)
    except (TypeError, ValueError, RuntimeError):
        pass
    raise ValueError(f"{name} must be a whole number from 0 to 10**18, not {value!r:.80}")


def _clamp(count: Any) -> int:
    return count if type(count) is int else max(0, int(count)) if math.isfinite(count) else 0
