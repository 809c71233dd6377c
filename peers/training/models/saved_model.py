"""A checkpoint that the organiser names: a coordinator's, a peer's, a published one, or any of transformers'."""

from pathlib import Path
from typing import NamedTuple

import torch
from tokenizers import Tokenizer
from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerFast

from swarmpulse.peers.training.models import hub
from swarmpulse.peers.training.models.adapters import merge_adapters
from swarmpulse.peers.training.models.model import load_weights
from swarmpulse.schemas.stored import ADAPTER_CONFIG_FILE, ADAPTER_FILE
from swarmpulse.schemas.task import ModelChoice
from swarmpulse.swarm.runtime.errors import ConfigError, gist

_LORA_VARIANTS = ("use_rslora", "use_dora", "alpha_pattern", "rank_pattern")


class SavedModel(NamedTuple):
    """A checkpoint folder that holds full weights, or LoRA adapters for a model on the hub, or both."""

    folder: Path

    @classmethod
    def find(cls, path: Path) -> "SavedModel":
        """The checkpoint at `path`. For a run's state folder, that is its latest checkpoint."""
        for folder in path.parent if path.is_file() else path, path / "checkpoints/latest", path / "latest":
            if (saved := cls(folder.resolve())).has_weights or saved.has_adapters:
                return saved
        raise ConfigError(
            f"{path} holds no safetensors weights. Name a checkpoint, such as STATE_DIR/checkpoints/best."
        )

    @property
    def has_weights(self) -> bool:
        return bool(hub.weights_in(self.folder))

    @property
    def has_adapters(self) -> bool:
        return (self.folder / ADAPTER_FILE).exists()

    def has_adapters_of(self, choice: ModelChoice, commit: str | None) -> bool:
        if choice.lora is None or not self.has_adapters:
            return False
        saved = hub.read_json(self.folder / ADAPTER_CONFIG_FILE)
        is_for_it = saved.get("base_model_name_or_path") == choice.name and saved.get("revision") in (None, commit)
        has_base = self.has_weights or (choice.has_hub_weights and is_for_it)
        is_alike = (saved.get("r"), saved.get("lora_alpha")) == (choice.lora.rank, choice.lora.scale)
        return has_base and is_alike and not any(map(saved.get, _LORA_VARIANTS))

    def require_vocabulary(self, tokenizer: PreTrainedTokenizerFast) -> None:
        """Raises if the saved tokenizer is not the task's: weights of the right shape would load without an error."""
        try:
            own = Tokenizer.from_file(str(self.folder / "tokenizer.json")).get_vocab()
        except Exception:  # the file is optional, and tokenizers raises no narrower class
            return
        if differing := own.items() - tokenizer.get_vocab().items():
            raise ConfigError(
                f"The tokenizer in {self.folder} is not the task's: it has {min(differing)[0]!a:.40} as token "
                f"{min(differing)[1]}. Name the model that it was made from, or its tokenizer in task.model.tokenizer."
            )

    def base(self, config: PretrainedConfig) -> PreTrainedModel:
        if self.has_weights:
            return load_weights(hub.weights_in(self.folder), str(self.folder), config, torch.float32)
        saved = hub.read_json(self.folder / ADAPTER_CONFIG_FILE)
        name = str(saved.get("base_model_name_or_path"))
        return load_weights(hub.fetch_weights(name, saved.get("revision")), name, config, torch.float32)

    def merged(self, config: PretrainedConfig) -> PreTrainedModel:
        base = self.base(config)
        try:
            return merge_adapters(base, self.folder) if self.has_adapters else base
        except Exception as error:  # peft and safetensors raise their own
            raise ConfigError(f"The adapters in {self.folder} cannot be used: {gist(error)}") from None
