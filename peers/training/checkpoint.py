"""A peer's checkpoints. `latest` is a link that moves only once a new one is whole and on disk."""

import pickle
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerFast

from swarmpulse.schemas.spec import RunSpec
from swarmpulse.schemas.stored import CHECKPOINT_INFO_FILE, CheckpointInfo
from swarmpulse.swarm.errors import ConfigError, gist
from swarmpulse.swarm.files import flush_to_disk, load_stored, point_link
from swarmpulse.swarm.weights import fingerprint

_OPTIMIZER_FILE = "optimizer.pt"


class Checkpoints:
    def __init__(self, state_dir: Path, spec: RunSpec) -> None:
        self._run_id = spec.run_id
        self.folder = state_dir / "checkpoints" / f"{spec.run_id}-{spec.instance[:8]}"
        self.latest = self.folder / "latest"

    def load(self) -> tuple[PreTrainedModel, dict[str, Any]] | None:
        """The model and the optimizer's state, if this peer has saved any for this run."""
        if not self.latest.exists():
            return None
        info = load_stored(self.latest / CHECKPOINT_INFO_FILE, CheckpointInfo)
        try:
            model = AutoModelForCausalLM.from_pretrained(self.latest, dtype=torch.float32, use_safetensors=True)
            state = torch.load(self.latest / _OPTIMIZER_FILE, weights_only=True)
            if fingerprint(model.parameters()) != info.fingerprint:
                raise ValueError("its weights are not the ones that were saved")
        except Exception as error:  # safetensors, torch and transformers each raise their own
            problem = "its optimizer state is unreadable" if isinstance(error, pickle.PickleError) else gist(error)
            raise ConfigError(
                f"The checkpoint {self.latest} is damaged and was left as it is ({problem}). "
                "Move its folder away to start from the swarm's weights."
            ) from None
        return model, state

    def save(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerFast, state: dict[str, Any], step: int
    ) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(prefix=f"step-{step}-", dir=self.folder))
        try:
            model.save_pretrained(draft)
            tokenizer.save_pretrained(draft)
            torch.save(state, draft / _OPTIMIZER_FILE)
            info = CheckpointInfo(run_id=self._run_id, step=step, fingerprint=fingerprint(model.parameters()))
            (draft / CHECKPOINT_INFO_FILE).write_text(info.model_dump_json())
            for path in [*draft.iterdir(), draft]:
                flush_to_disk(path)
            point_link(self.latest, draft)
        finally:
            for old in self.folder.glob("step-*"):
                if old.name != self.latest.resolve().name:
                    shutil.rmtree(old, ignore_errors=True)
