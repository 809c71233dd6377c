"""LoRA adapters, through peft. Their tensors are named as in peft's saved files."""

import re
import warnings
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers import PreTrainedModel

from swarmpulse.schemas.stored import ADAPTER_FILE
from swarmpulse.schemas.task import ModelChoice
from swarmpulse.swarm.runtime.errors import ConfigError, gist

if TYPE_CHECKING:
    from peft import PeftModel


def add_adapters(base: PreTrainedModel, choice: ModelChoice, seed: int) -> "PeftModel":
    """Wraps `base` in seeded LoRA adapters, which are float32 whatever its dtype is."""
    import peft  # slow to import

    assert choice.lora is not None
    config = peft.LoraConfig(
        r=choice.lora.rank,
        lora_alpha=choice.lora.scale,
        target_modules=choice.lora.target_modules or "all-linear",
        task_type="CAUSAL_LM",
    )
    try:
        with warnings.catch_warnings(action="ignore"):  # peft warns of settings that it corrects itself
            model = peft.get_peft_model(base, config)
    except Exception as error:  # peft raises several kinds
        raise ConfigError(f"The task's adapters cannot be built: {gist(error)} Correct task.model.lora.") from None
    assert isinstance(model, peft.PeftModel)
    if tied := _tied_target(model):
        raise ConfigError(f"{tied} Name only other layers in task.model.lora.target_modules.")
    torch.default_generator.manual_seed(seed)
    for layer in model.modules():  # initialise again: peft rounded them to the base's dtype, which varies by peer
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.reset_lora_parameters("default", True)  # type: ignore[no-untyped-call]
    saved = model.peft_config["default"]
    saved.base_model_name_or_path = choice.name if choice.has_hub_weights else None
    saved.revision = choice.revision if choice.has_hub_weights else None
    return model


def shared_part(model: torch.nn.Module, choice: ModelChoice) -> torch.nn.Module:
    """The part of the model that peers keep in sync: with LoRA, the adapters, and the base if it is not on the hub."""
    if choice.lora is None:
        return model
    shared = torch.nn.Module()
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            _register(shared, name.replace(".default.", ".").removesuffix(".default"), parameter)
        elif not choice.has_hub_weights:
            _register(shared, re.sub(r"^base_model\.model\.|\.base_layer", "", name), parameter)
    return shared


def load_adapters(shared: torch.nn.Module, folder: Path) -> bool:
    """Loads the folder's adapters into `shared`. Returns False, and loads nothing, if names or shapes differ."""
    try:
        saved = load_file(folder / ADAPTER_FILE)
    except SafetensorError as error:
        raise ConfigError(f"{folder / ADAPTER_FILE} is damaged: {gist(error)}") from None
    ours = {name: each.shape for name, each in shared.named_parameters() if each.requires_grad}
    if ours != {name: each.shape for name, each in saved.items()}:
        return False
    shared.load_state_dict(saved, strict=False)
    return True


def merge_adapters(base: PreTrainedModel, folder: Path) -> PreTrainedModel:
    import peft

    with warnings.catch_warnings(action="ignore"):
        model = peft.PeftModel.from_pretrained(base, folder, torch_device="cpu")
        if tied := _tied_target(model):
            raise ValueError(tied)
        merged: PreTrainedModel = model.merge_and_unload()
    return merged.requires_grad_(True)


def _tied_target(model: torch.nn.Module) -> str | None:
    parameters = dict(model.named_parameters(remove_duplicate=False))
    uses = Counter(map(id, parameters.values()))
    for name, parameter in parameters.items():
        if name.endswith(".base_layer.weight") and uses[id(parameter)] > 1:
            return f"{name.split('.')[-3]} shares its weights with another layer, so no adapter can be merged into it."
    return None


def _register(root: torch.nn.Module, name: str, parameter: torch.nn.Parameter) -> None:
    *path, last = name.split(".")
    for part in path:
        if not hasattr(root, part):
            root.add_module(part, torch.nn.Module())
        root = getattr(root, part)
    root.register_parameter(last, parameter)
