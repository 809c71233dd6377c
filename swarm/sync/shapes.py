"""Checks that a peer's model has the same tensor shapes as the run's."""

from collections.abc import Sequence
from itertools import zip_longest

from swarmpulse.schemas.text import printable
from swarmpulse.swarm.runtime.errors import ConfigError

NamedShapes = Sequence[tuple[str, list[int]]]


class OtherModel(ConfigError):
    """Our model's tensors are not those of the run's."""


def check_shapes(ours: NamedShapes, theirs: NamedShapes, kind: str) -> None:
    """Raise `OtherModel` unless the shapes match in order. Names are ignored, as wrappers such as DDP change them."""
    for own, other in zip_longest(ours, theirs):
        if own is None or other is None or own[1] != other[1]:
            raise OtherModel(
                f"This peer's model is not the run's. Among the {kind}, it has {_describe(own)} where the run has "
                f"{_describe(other)}. Build the same model as the others, or join another run."
            )


def _describe(tensor: tuple[str, list[int]] | None) -> str:
    return "nothing more" if tensor is None else f"{printable(tensor[0])[:80]} of shape {tensor[1]}"
