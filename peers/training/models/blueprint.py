"""A task's model before it has weights."""

import copy
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from swarmpulse.peers.training.models.adapters import add_adapters
from swarmpulse.peers.training.models.architecture import empty_model, generation_settings, load_config
from swarmpulse.peers.training.models.chat_template import ChatTemplate
from swarmpulse.peers.training.models.model import initial_model
from swarmpulse.peers.training.models.portable import make_portable
from swarmpulse.peers.training.models.tokenizer import load_tokenizer
from swarmpulse.peers.training.models.versions import require_transformers_5
from swarmpulse.schemas.chain import Start
from swarmpulse.schemas.task import Task


class Blueprint:
    """A model's tokenizer, config and size, without weights. Raises `ConfigError` if no peer could build it."""

    def __init__(self, task: Task, start: Start | None = None) -> None:
        require_transformers_5()
        self._start = start or Start()
        self.task = task = self._start.pin(task)
        self.has_own_weights = self._start.own_weights
        """Whether its starting weights come from the coordinator."""
        corpus = self._start.corpus
        self._may_have_chats = corpus.has_chats if corpus else task.data.source in ("files", "dataset")
        self.tokenizer = load_tokenizer(task.model, for_chats=self._may_have_chats)
        self.longest_sequence = corpus.longest if corpus else task.sequence_length
        self.unreachable_end: str | None = None
        """An end-of-turn token that the model cannot learn to write. Only a coordinator sets it, from the weights."""
        self.config = load_config(task, self.tokenizer)
        with torch.random.fork_rng(devices=[]):  # keeps the caller's random state
            empty = empty_model(copy.deepcopy(self.config))
            self.parameters = sum(each.numel() for each in empty.parameters())
            self._model_config = empty.config
            self._model_config.architectures = [type(empty).__name__]
            self._empty: Any = self.with_adapters(empty)
        self.trained_tensor_sizes = [each.numel() for each in self._empty.parameters() if each.requires_grad]
        self.trainable_parameters = sum(self.trained_tensor_sizes)

    @property
    def vocabulary(self) -> int:
        """The number of rows in the model's embedding table."""
        return int(self.config.get_text_config(decoder=True).vocab_size)

    def base(self, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
        """The model with its starting weights and no adapters. This is the only method that downloads large files."""
        return initial_model(self.task, self.config, dtype)

    def with_adapters(self, base: PreTrainedModel) -> torch.nn.Module:
        return add_adapters(base, self.task.model, self.task.seed) if self.task.model.lora else base

    def files(self) -> dict[str, bytes]:
        """The files that `from_pretrained` needs beside the weights. They come from the spec, never from a peer."""
        choice = self.task.model
        with tempfile.TemporaryDirectory() as folder:
            self.tokenizer.save_pretrained(folder)
            generation_settings(choice, self.config, self._end_of_turn()).save_pretrained(folder)
            if choice.lora:
                self._empty.peft_config["default"].save_pretrained(folder)
            if not choice.lora or not choice.has_hub_weights:  # config.json makes a folder pass for a full model
                self._model_config.dtype = torch.float32
                self._model_config.save_pretrained(folder)
            make_portable(Path(folder))
            return {path.name: path.read_bytes() for path in sorted(Path(folder).iterdir())}

    def _end_of_turn(self) -> int | None:
        """The end-of-turn token's id. With dealt data the corpus names it, so a volunteer runs no chat template."""
        if corpus := self._start.corpus:
            token = corpus.end_of_turn
        else:
            token = ChatTemplate(self.tokenizer).end_of_turn if self._may_have_chats else None
        number: int | None = self.tokenizer.backend_tokenizer.token_to_id(token) if token else None
        return number
