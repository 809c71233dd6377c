"""A peer's checkpoints. `latest` is a link that moves only once a new one is whole and on disk."""

import pickle
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, PreTrainedModel

from swarmpulse.schemas.spec import RunSpec
from swarmpulse.schemas.stored import ADAPTER_FILE, CHECKPOINT_INFO_FILE, WEIGHTS_FILE, CheckpointInfo
from swarmpulse.swarm.protocol.fingerprint import fingerprint
from swarmpulse.swarm.runtime.errors import ConfigError, gist
from swarmpulse.swarm.runtime.files import flush_to_disk, load_stored, point_link

_OPTIMIZER_FILE = "optimizer.pt"


class Checkpoints:
    """Saves and loads one peer's checkpoints of one run."""

    def __init__(self, state_dir: Path, spec: RunSpec) -> None:
        self._run_id = spec.run_id
        self.folder = state_dir / "checkpoints" / f"{spec.run_id}-{spec.instance[:8]}"
        self.latest = self.folder / "latest"

    def load(self) -> tuple[PreTrainedModel, dict[str, Any]] | None:
        """The whole model and the optimizer's state, if this peer has saved any for this run."""
        if not self.latest.exists():
            return None
        with self._opening() as info:
            model = AutoModelForCausalLM.from_pretrained(self.latest, dtype=torch.float32, use_safetensors=True)
            return model, self._state(info, model)

    def load_adapters(self, shared: torch.nn.Module) -> dict[str, Any] | None:
        """For a LoRA run: loads any checkpoint into the model's `shared_part`, and returns the optimizer's state."""
        if not self.latest.exists():
            return None
        with self._opening() as info:
            for file in self.latest.glob("*.safetensors"):
                shared.load_state_dict(load_file(file), strict=False)
            return self._state(info, shared)

    def save(self, shared: torch.nn.Module, files: Mapping[str, bytes], state: dict[str, Any], step: int) -> None:
        """Replaces the previous checkpoint. `files` are the config and tokenizer files from `Blueprint.files`."""
        self.folder.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(prefix=f"step-{step}-", dir=self.folder))
        try:
            _save_weights(shared, draft)
            for name, content in files.items():
                (draft / name).write_bytes(content)
            torch.save(state, draft / _OPTIMIZER_FILE)
            info = CheckpointInfo(run_id=self._run_id, step=step, fingerprint=_fingerprint(shared))
            (draft / CHECKPOINT_INFO_FILE).write_text(info.model_dump_json())
            for path in [*draft.iterdir(), draft]:
                flush_to_disk(path)
            point_link(self.latest, draft)
        finally:
            for old in self.folder.glob("step-*"):
                if old.name != self.latest.resolve().name:
                    shutil.rmtree(old, ignore_errors=True)

    @contextmanager
    def _opening(self) -> Iterator[CheckpointInfo]:
        info = load_stored(self.latest / CHECKPOINT_INFO_FILE, CheckpointInfo)
        try:
            yield info
        except Exception as error:  # safetensors, torch and transformers each raise their own
            problem = "its optimizer state is unreadable" if isinstance(error, pickle.PickleError) else gist(error)
            raise ConfigError(
                f"The checkpoint {self.latest} is damaged and was left as it is ({problem}). "
                "Move its folder away to start from the swarm's weights."
            ) from None

    def _state(self, info: CheckpointInfo, shared: torch.nn.Module) -> dict[str, Any]:
        state: dict[str, Any] = torch.load(self.latest / _OPTIMIZER_FILE, weights_only=True)
        if _fingerprint(shared) != info.fingerprint:
            raise ValueError("its weights are not the ones that were saved")
        return state


def _fingerprint(shared: torch.nn.Module) -> str:
    is_whole = isinstance(shared, PreTrainedModel)
    return fingerprint(each for each in shared.parameters() if is_whole or each.requires_grad)


def _save_weights(shared: torch.nn.Module, folder: Path) -> None:
    if isinstance(shared, PreTrainedModel):
        shared.save_pretrained(folder)
        return
    for file, is_trained in (ADAPTER_FILE, True), (WEIGHTS_FILE, False):
        if tensors := {name: each.data for name, each in shared.named_parameters() if each.requires_grad == is_trained}:
            save_file(tensors, folder / file, metadata={"format": "pt"})
