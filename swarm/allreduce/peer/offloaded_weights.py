"""hivemind steps its own copy of the weights. This keeps that copy right when the user loads a checkpoint."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from hivemind.optim.state_averager import TrainingStateAverager


class OffloadedWeights:
    """hivemind's copy of the weights. Version counters tell the user's changes to the model from hivemind's."""

    def __init__(self, averager: TrainingStateAverager) -> None:
        self._averager = averager
        self._before_download: list[torch.Tensor] | None = None
        self.take_from_model()  # hivemind's trial step has decayed its copy

    @property
    def copies(self) -> list[torch.Tensor]:
        return [each for group in self._averager.optimizer.param_groups for each in group["params"]]

    @property
    def user_changed_model(self) -> bool:
        return self._versions != self._model_versions()

    @property
    def are_first_download(self) -> bool:
        """Whether the model holds just what the first download put there."""
        return self._before_download is not None and not self.user_changed_model

    @contextmanager
    def first_download(self) -> Iterator[None]:
        """Set the model's weights aside around the first download: they may be from a checkpoint with a later step."""
        own = [each.detach().to("cpu", copy=True) for each in self._averager.main_parameters]
        before = self._model_versions()
        yield
        self._before_download = own if self._model_versions() != before else None

    def undo_first_download(self) -> None:
        with torch.no_grad():
            for parameter, own in zip(self._averager.main_parameters, self._before_download or (), strict=True):
                parameter.copy_(own)

    def take_from_model(self) -> None:
        with torch.no_grad(), self._averager.lock_averaged_tensors:
            for parameter, copy in zip(self._averager.main_parameters, self.copies, strict=True):
                copy.copy_(parameter)
        self.note_own_change()

    def note_own_change(self) -> None:
        self._versions = self._model_versions()
        self._before_download = None

    def _model_versions(self) -> list[int]:
        return [parameter._version for parameter in self._averager.main_parameters]
