"""Notices when the trainable parameters change after `peer.optimizer`, which fixes those that the swarm shares."""

import time

import torch

from swarmpulse.swarm.runtime.errors import ConfigError

_WALK_PERIOD = 1.0  # listing a large model's parameters takes a millisecond, and reading their flags far less


class TrainedSet:
    """The parameters given to `peer.optimizer`. One that was frozen then may be unfrozen and frozen at will."""

    def __init__(self, model: torch.nn.Module, parameters: list[torch.Tensor]) -> None:
        self.parameters = parameters
        self._model = model
        self._names: dict[torch.Tensor, str] = {each: name for name, each in model.named_parameters()}
        shared = set(parameters)
        self._must_train = [each for each in parameters if each.requires_grad]
        self._must_rest = [each for each in self._names if not each.requires_grad and each not in shared]
        self._walked_at = -_WALK_PERIOD

    def require_unchanged(self) -> None:
        """Raise `ConfigError` if a parameter outside the set is now trainable, or a trained one is frozen."""
        woken = [self._names[each] for each in self._must_rest if each.requires_grad]
        frozen = [self._names.get(each, "a parameter") for each in self._must_train if not each.requires_grad]
        if frozen or time.monotonic() - self._walked_at >= _WALK_PERIOD:
            named = self._model.named_parameters()
            woken += [name for name, each in named if each.requires_grad and each not in self._names]
        if not woken and not frozen:
            self._walked_at = time.monotonic()
            return
        changes = [f"{_some(woken)} would never be trained"] if woken else []
        changes += [f"{_some(frozen)} would move although frozen"] if frozen else []
        raise ConfigError(
            f"The model's trainable parameters have changed since peer.optimizer(): {', and '.join(changes)}. Add "
            "adapters, resize and freeze before that call: with trl, pass get_peft_model(model, config) to both, and "
            "leave out peft_config. To unfreeze a layer later, hand it over while frozen, in params=."
        )


def _some(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1:,} more" if len(names) > 1 else "")
