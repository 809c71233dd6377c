"""hivemind steps its own copy of the weights. This keeps that copy right through resumes, and frameworks off it."""

from collections.abc import Callable
from typing import Any

import hivemind
import torch
from loguru import logger


class _Group(dict[str, Any]):
    def __init__(self, values: dict[str, Any], on_new_rate: Callable[[], None]) -> None:
        super().__init__(values)
        self._on_new_rate = on_new_rate

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "lr" and value != self["lr"]:
            self._on_new_rate()
        super().__setitem__(key, value)


class OffloadingOptimizer(hivemind.Optimizer):
    completed_step = 0
    """`local_epoch` as of the last `step` that returned. `local_epoch` itself rises in the middle of one."""
    downloading = False
    _on_download: Callable[[], None]
    _versions: list[int]
    _replaced: tuple[list[torch.Tensor], list[int]] | None = None
    _warned_of_rate = False

    @property
    def param_groups(self) -> tuple[dict[str, Any], ...]:
        """Copies, as in hivemind. Trainer always builds a scheduler on them, which needs `initial_lr` to stay."""
        return tuple(
            _Group({"initial_lr": each.get("lr"), **each}, self._warn_of_rate) for each in super().param_groups
        )

    @property
    def state(self) -> dict[Any, Any]:
        """Copies too: Lightning would move the real ones to the GPU, away from the weights that they update."""
        return {key: dict(each) if isinstance(each, dict) else each for key, each in super().state.items()}

    def load_state_from_peers(self, **kwargs: Any) -> None:
        self.downloading = True
        try:
            super().load_state_from_peers(**kwargs)
        finally:
            self.downloading = False
        self._note_new_state()

    def take_swarm_weights(self) -> None:
        """The first download. The model's own weights may be a checkpoint's, whose step we have yet to be told."""
        own = [each.detach().to("cpu", copy=True) for each in self.state_averager.main_parameters]
        before = self._model_versions()
        self.load_state_from_peers()
        self._replaced = (own, self._versions) if self._versions != before else None

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state = dict(state_dict["state"])
        step = state.pop("local_epoch", self.local_epoch)
        if self._replaced is not None and self._replaced[1] == self._model_versions():
            if step <= self.local_epoch:
                return  # the swarm has got at least as far
            with torch.no_grad():
                for parameter, own in zip(self.state_averager.main_parameters, self._replaced[0], strict=True):
                    parameter.copy_(own)
        self.state_averager.local_epoch = step
        self.state_averager._update_scheduler()  # first, so that the saved learning rate is the one that stays
        self.opt.load_state_dict({**state_dict, "state": state})
        self.take_model_weights()
        self.tracker.report_local_progress(self.local_epoch, samples_accumulated=0)
        self.tracker.global_progress.next_fetch_time = 0.0
        if not self.client_mode:
            self.state_averager.state_sharing_priority = self.local_epoch
        self._note_new_state()

    def take_model_weights(self) -> None:
        """Otherwise the next global step would overwrite a checkpoint that was loaded into the model."""
        copies = (parameter for group in self.opt.param_groups for parameter in group["params"])
        with torch.no_grad(), self.state_averager.lock_averaged_tensors:
            for parameter, copy in zip(self.state_averager.main_parameters, copies, strict=True):
                copy.copy_(parameter)
        self._versions = self._model_versions()

    def _model_versions(self) -> list[int]:
        return [parameter._version for parameter in self.state_averager.main_parameters]

    def _note_new_state(self) -> None:
        self.completed_step, self._versions = self.local_epoch, self._model_versions()
        self._on_download()

    def _warn_of_rate(self) -> None:
        if not self._warned_of_rate:
            self._warned_of_rate = True
            logger.info("The learning rate follows the swarm's step, so only peer.optimizer(scheduler=...) sets it.")
