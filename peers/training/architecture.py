"""A task's tokenizer and model config, built from data alone."""

import inspect
from typing import Any

import psutil
import torch
import transformers
from loguru import logger
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedTokenizerFast

from swarmpulse.peers.training import hub
from swarmpulse.schemas.task import BYTE_TOKENIZER, ModelChoice, Task, steers_loading
from swarmpulse.swarm.errors import ConfigError, gist
from swarmpulse.swarm.options import suggest

_END_OF_TEXT = "<|endoftext|>"
_MAX_LAYERS = 1024
_HOST_BYTES_PER_PARAMETER = 16  # hivemind keeps the weights, the gradients and AdamW's two moments in main memory


def load_tokenizer(choice: ModelChoice) -> PreTrainedTokenizerFast:
    """Only `tokenizer.json` is loaded: the other files of a tokenizer can name classes and local paths."""
    name = choice.tokenizer or choice.name or BYTE_TOKENIZER
    if name == BYTE_TOKENIZER:
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        backend = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(alphabet)}, []))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = decoders.ByteLevel()
        return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=_END_OF_TEXT)
    folder = hub.fetch(
        name, choice.revision if name == choice.name else None, "tokenizer.json", "tokenizer_config.json"
    )
    try:
        backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception as error:  # tokenizers raises no narrower class
        raise ConfigError(f"The tokenizer of {name} cannot be read: {gist(error)}") from None
    backend.no_truncation()
    backend.no_padding()
    named = hub.read_json(folder / "tokenizer_config.json").get("eos_token")
    guesses = (named.get("content") if isinstance(named, dict) else named, _END_OF_TEXT, "</s>", "[SEP]")
    known = (each for each in guesses if isinstance(each, str) and backend.token_to_id(each) is not None)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=next(known, None))


def load_config(task: Task, tokenizer: PreTrainedTokenizerFast, *, to_train: bool = True) -> PreTrainedConfig:
    config = _build(task, _from_hub(task.model), len(tokenizer), tokenizer.eos_token_id)
    needed = _count_parameters(config) * _HOST_BYTES_PER_PARAMETER
    if to_train and needed > psutil.virtual_memory().total:
        raise ConfigError(
            f"This run's model needs at least {needed / 2**30:,.0f} GiB of main memory, and this machine has "
            f"{psutil.virtual_memory().total / 2**30:.0f} GiB. Join from a larger machine."
        )
    return config


def check_config(task: Task) -> None:
    """For the coordinator: refuse a model that no peer could build."""
    try:
        from_hub = _from_hub(task.model)
    except ConfigError as error:  # peers may reach the hub although we cannot
        logger.warning("task.model.config is not checked. {}", error)
        return
    _count_parameters(_build(task, from_hub, vocabulary=0, end_of_text=None))


def _from_hub(choice: ModelChoice) -> dict[str, Any]:
    if choice.name is None:
        return {}
    return dict(
        _without_loader_keys(hub.read_json(hub.fetch(choice.name, choice.revision, "config.json") / "config.json"))
    )


def _build(task: Task, from_hub: dict[str, Any], vocabulary: int, end_of_text: int | None) -> PreTrainedConfig:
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
    values.pop("model_type")
    if any(isinstance(value, int) and value > _MAX_LAYERS for key, value in values.items() if "layer" in key):
        raise ConfigError(f"The task's model has more than {_MAX_LAYERS} layers. The organiser must make it smaller.")
    try:
        config: PreTrainedConfig = config_class(**values)
    except Exception as error:  # each architecture validates in its own way
        raise _unusable(error) from None
    text = config.get_text_config()
    if vocabulary > text.vocab_size:
        raise ConfigError(f"The task's tokenizer has {vocabulary} tokens, but its model only {text.vocab_size}.")
    positions = getattr(text, "max_position_embeddings", None)
    if positions and 0 < positions < task.sequence_length:
        raise ConfigError(f"task.sequence_length is {task.sequence_length}, but the model takes {positions} at most.")
    return config


def _count_parameters(config: PreTrainedConfig) -> int:
    try:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    except Exception as error:  # as above
        raise _unusable(error) from None
    return sum(parameter.numel() for parameter in model.parameters())


def _unusable(error: Exception) -> ConfigError:
    return ConfigError(f"The task's model cannot be built: {gist(error)} Correct task.model.config.")


def _without_loader_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_loader_keys(inner) for key, inner in value.items() if not steers_loading(key)}
    return value
