"""The model that a task starts from."""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from loguru import logger
from safetensors import safe_open
from transformers import AutoModelForCausalLM, GenerationConfig, PretrainedConfig, PreTrainedModel

from swarmpulse.peers.training.models import hub
from swarmpulse.peers.training.models.architecture import generation_settings
from swarmpulse.schemas.task import Task
from swarmpulse.swarm.runtime.errors import ConfigError, gist

_TRIAL_LENGTH = 8


def initial_model(task: Task, config: PretrainedConfig, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
    """The task's starting model, seeded so that all peers start alike even if they cannot get the swarm's weights."""
    torch.default_generator.manual_seed(task.seed)
    choice = task.model
    if choice.name is not None and choice.pretrained:
        files = hub.fetch_weights(choice.name, choice.revision)
        model = load_weights(files, choice.name, config, dtype, may_lack=bool(choice.config) and not choice.lora)
    else:
        model = AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False)
    _require_causal(model, min(_TRIAL_LENGTH, task.sequence_length))
    model.generation_config = generation_settings(choice, config)
    return model


def load_weights(
    files: list[Path], name: str, config: PretrainedConfig, dtype: torch.dtype, *, may_lack: bool = False
) -> PreTrainedModel:
    """Loads a model from links to `files` in a new folder, since foreign index and adapter files can point anywhere."""
    transformers.logging.disable_progress_bar()
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # what matters in its loading report is reported below
    try:
        with tempfile.TemporaryDirectory() as folder:
            _link_shards(files, Path(folder))
            outcome: Any = AutoModelForCausalLM.from_pretrained(
                folder,
                config=config,
                generation_config=GenerationConfig(),  # or it looks for a file
                dtype=dtype,
                trust_remote_code=False,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
            )
    except Exception as error:  # safetensors and each architecture raise their own
        raise ConfigError(f"The weights of {name} do not fit the task: {gist(error)}") from None
    finally:
        transformers.logging.set_verbosity(verbosity)
    model: PreTrainedModel = outcome[0]
    report = outcome[1]
    if other := sorted(each[0] for each in report["mismatched_keys"]):
        raise ConfigError(
            f"The weights of {name} do not fit the task: {other[0]} has another shape. Correct task.model."
        )
    if missing := sorted(report["missing_keys"]):
        problem = f"{name} lacks {len(missing)} of the model's tensors, such as {missing[0]}"
        if not may_lack:
            raise ConfigError(f"{problem}. Choose a checkpoint that was trained as the task's causal language model.")
        logger.warning("{}. With task.model.config as it is, those start at random.", problem)
    model.config.name_or_path = model.name_or_path = ""
    return model


def _link_shards(files: list[Path], folder: Path) -> None:
    places = {}
    for number, file in enumerate(files):
        link = folder / f"{number}.safetensors"
        link.symlink_to(file.resolve(strict=True))
        with safe_open(link, "pt") as tensors:
            for key in tensors.keys():  # noqa: SIM118 (it is no mapping)
                places[key] = link.name
                if key.endswith("weight") and tensors.get_slice(key).get_dtype() not in ("F64", "F32", "F16", "BF16"):
                    raise ValueError(f"{key} is quantised. Name the model that it was made from.")
    (folder / hub.WEIGHTS_INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}))


@torch.no_grad()
def _require_causal(model: PreTrainedModel, length: int) -> None:
    """Raises if the model sees later tokens: it would learn to copy them, and its loss would mean nothing."""
    size = model.config.get_text_config(decoder=True).vocab_size
    one = torch.arange(length) + min(size // 2, size - 2 * length)
    other = torch.cat([one[: length // 2], one[length // 2 :] + length])
    try:
        logits = [model.eval()(input_ids=each[None] % size, use_cache=False).logits[0].float() for each in (one, other)]
    except Exception as error:  # each architecture raises its own
        raise ConfigError(f"The task's model cannot read a sequence: {gist(error)} Correct task.model.") from None
    change = (logits[0] - logits[1]).abs().amax(dim=1)
    rounding = 1e-4 if model.dtype == torch.float32 else 0.1
    if change[: length // 2].max() > rounding * change.max():
        raise ConfigError(
            f"This {model.config.model_type} model sees the tokens that it should predict, so it is not causal. "
            "Choose another."
        )
