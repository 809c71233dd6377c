"""A task's model config, built from data files without running any code from the hub."""

import inspect
import json
import re
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import (
    AutoModelForCausalLM,
    GenerationConfig,
    PretrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerFast,
)

from swarmpulse.peers.training.models import hub
from swarmpulse.schemas.task import ModelChoice, Task, steers_loading
from swarmpulse.swarm.runtime.errors import ConfigError, gist
from swarmpulse.swarm.runtime.options import suggest

_MAX_LAYERS = 1024
_POSITIONS = ("max_position_embeddings", "max_target_positions", "max_seq_len", "seq_length", "context_length")
_GENERATION_FILE = "generation_config.json"


def load_config(task: Task, tokenizer: PreTrainedTokenizerFast) -> PretrainedConfig:
    config = _build(task, _from_hub(task.model), len(tokenizer), tokenizer.eos_token_id)
    rows = config.get_text_config(decoder=True).vocab_size
    if max(tokenizer.vocab_size, 1 + (tokenizer.eos_token_id or 0)) > rows:  # not len(): Gemma 3 adds an image token
        raise ConfigError(f"The task's tokenizer has {len(tokenizer)} tokens, but its model only {rows}.")
    if (most := longest_sequence(config)) and most < task.sequence_length:
        raise ConfigError(f"task.sequence_length is {task.sequence_length}, but the model takes {most} at most.")
    return config


def longest_sequence(config: PretrainedConfig) -> int | None:
    """The model's context length in tokens, or None if it has no limit."""
    text = config.get_text_config(decoder=True)
    limits = (getattr(text, name, None) for name in _POSITIONS)
    return next((each for each in limits if isinstance(each, int) and each > 0), None)


def hub_commit(choice: ModelChoice) -> str | None:
    return None if choice.name is None else hub.fetch(choice.name, choice.revision, "config.json").name


def generation_settings(
    choice: ModelChoice, config: PretrainedConfig, end_of_turn: int | None = None
) -> GenerationConfig:
    """The generation config, with `end_of_turn` as a stop token: a model tuned on chats never ends the whole text."""
    settings = _own_generation_settings(choice, config)
    ends = settings.eos_token_id
    ends = [] if ends is None else ends if isinstance(ends, list) else [ends]
    if end_of_turn is not None and end_of_turn not in ends:
        settings.eos_token_id = [end_of_turn, *ends]
        settings._from_model_config = False  # or transformers 4 takes the model's config in its place
    return settings


def _own_generation_settings(choice: ModelChoice, config: PretrainedConfig) -> GenerationConfig:
    """The hub model's generation config, or the default if it has none or transformers would refuse to save it."""
    if choice.name is not None:
        folder = hub.fetch(choice.name, choice.revision, "config.json", _GENERATION_FILE)
        if given := _without_loader_keys(hub.read_json(folder / _GENERATION_FILE)):
            for change in {}, {"do_sample": True}:  # many set a temperature and forget do_sample
                with suppress(ValueError, TypeError):
                    settings = GenerationConfig(**given | change)
                    settings.validate(strict=True)
                    return settings
    return GenerationConfig.from_model_config(config)


def empty_model(config: PretrainedConfig) -> PreTrainedModel:
    """The model on the meta device, where tensors have shapes but take no memory."""
    try:
        with torch.device("meta"):
            model: PreTrainedModel = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    except Exception as error:  # each architecture validates in its own way
        raise _unusable(error) from None
    return model


def _from_hub(choice: ModelChoice) -> dict[str, Any]:
    if choice.name is None:
        return {}
    values = hub.read_json(hub.fetch(choice.name, choice.revision, "config.json") / "config.json")
    parts = [values, *(each for each in values.values() if isinstance(each, dict))]
    if choice.pretrained and any(part.get(key) for part in parts for key in ("quantization_config", "quantization")):
        raise ConfigError(f"{choice.name} is quantised, so it cannot be trained. Name the model that it was made from.")
    return dict(_without_loader_keys(values))


def _build(task: Task, from_hub: dict[str, Any], vocabulary: int, end_of_text: int | None) -> PretrainedConfig:
    model_type = str((from_hub | task.model.config).get("model_type"))
    causal = transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    if model_type not in causal:
        raise ConfigError(
            f"{model_type!r:.80} is not a causal language model of transformers {transformers.__version__}. "
            f"{suggest(model_type, sorted(causal))[:200]}"
        )
    config_class = transformers.CONFIG_MAPPING[model_type]
    known = {"model_type", *inspect.signature(config_class).parameters, *config_class.attribute_map, *from_hub}
    for key in task.model.config.keys() - known - {"rope_theta", "rope_scaling"}:
        raise ConfigError(
            f"task.model.config: {key!r:.80} is not a setting of {model_type}. {suggest(key, sorted(known))}"
        )
    values = dict(from_hub)
    if not from_hub:
        values = {"vocab_size": vocabulary or 257, "bos_token_id": end_of_text, "eos_token_id": end_of_text}
        if "max_position_embeddings" in known:
            values[config_class.attribute_map.get("max_position_embeddings", "max_position_embeddings")] = (
                task.sequence_length
            )
    values |= {config_class.attribute_map.get(key, key): value for key, value in task.model.config.items()}
    if _most_layers(values) > _MAX_LAYERS:
        raise ConfigError(f"The task's model has more than {_MAX_LAYERS} layers. The organiser must make it smaller.")
    if "is_decoder" in known:  # without it, BERT-like models attend to later tokens
        values |= {"is_decoder": task.model.config.get("is_decoder", True)}
    try:
        with tempfile.TemporaryDirectory() as folder:  # transformers treats a file differently from keywords
            Path(folder, "config.json").write_text(json.dumps(values))
            config: PretrainedConfig = config_class.from_pretrained(folder)
    except Exception as error:  # as above
        raise _unusable(error) from None
    return config


def _most_layers(values: dict[str, Any]) -> int:
    counts = [value for key, value in values.items() if isinstance(value, int) and re.search("(^n_layer|layers)$", key)]
    return max([0, *counts, *(_most_layers(each) for each in values.values() if isinstance(each, dict))])


def _unusable(error: Exception) -> ConfigError:
    return ConfigError(f"The task's model cannot be built: {gist(error)} Correct task.model.config.")


def _without_loader_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_loader_keys(inner) for key, inner in value.items() if not steers_loading(key)}
    return value
