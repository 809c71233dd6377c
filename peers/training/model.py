"""The model that a task starts from."""

from typing import Any, cast

import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from swarmpulse.peers.training import hub
from swarmpulse.schemas.task import Task
from swarmpulse.swarm.errors import ConfigError, gist


def initial_model(task: Task, config: PreTrainedConfig) -> PreTrainedModel:
    """The same on every peer, so that even those who cannot download the swarm's weights start alike."""
    torch.manual_seed(task.seed)
    choice = task.model
    if choice.name is None or not choice.pretrained:
        return cast(
            PreTrainedModel, AutoModelForCausalLM.from_config(config, dtype=torch.float32, trust_remote_code=False)
        )
    # The tensors are read here, because a folder's index and adapter files can point the loader at other files.
    files = hub.fetch_weights(choice.name, choice.revision)
    try:
        weights = {name: tensor for file in files for name, tensor in load_file(file).items()}
        model_class: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        model = model_class.from_pretrained(None, config=config, state_dict=weights, dtype=torch.float32)
    except Exception as error:  # safetensors and each architecture raise their own
        raise ConfigError(f"The weights of {choice.name} do not fit the task: {gist(error)}") from None
    return cast(PreTrainedModel, model)
