"""Turns a checkpoint into a complete model folder, taking whatever training has not changed from the base model."""

import shutil
from contextlib import suppress
from pathlib import Path

import torch
from loguru import logger
from safetensors import SafetensorError
from transformers import PreTrainedModel

from swarmpulse.peers.publishing.modelfile import MODELFILE, modelfile
from swarmpulse.peers.training.models import hub
from swarmpulse.peers.training.models.blueprint import Blueprint
from swarmpulse.peers.training.models.model import load_weights
from swarmpulse.peers.training.models.portable import Settings, edit_json, make_portable
from swarmpulse.peers.training.models.saved_model import SavedModel
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.schemas.stored import ADAPTER_CONFIG_FILE, ADAPTER_FILE, ADAPTER_FOLDER
from swarmpulse.swarm.runtime.errors import HubUnreachable

_CONFIG, _GENERATION, _TEMPLATE = "config.json", "generation_config.json", "chat_template.jinja"
_TOKENIZER = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", _TEMPLATE, "chat_template.json")
_FOR_OTHER_TOOLS = ("tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json", "*processor_config.json")
_LEAST_KEPT = 0.95  # of the change that training made. That keeps over 99% of what it gained in loss


def write_model(checkpoint: Path, spec: RunSpec, folder: Path) -> None:
    """Writes the merged model with the hub's tensor names and shapes. It moves files out of `checkpoint`, a copy."""
    blueprint = Blueprint(spec.task, spec.start)
    saved = SavedModel(checkpoint)
    model = saved.merged(blueprint.config)
    dtype = _round_if_harmless(model, saved, blueprint)
    # Otherwise saving keeps the layout that was loaded, with fused experts, which only transformers 5 reads.
    vars(model).pop("_weight_conversions", None)
    try:
        model.save_pretrained(folder)
    except SafetensorError as error:
        raise OSError(error) from None
    for file in checkpoint.iterdir():
        if file.name in (ADAPTER_FILE, ADAPTER_CONFIG_FILE):
            (folder / ADAPTER_FOLDER).mkdir(exist_ok=True)
            file.rename(folder / ADAPTER_FOLDER / file.name)
        elif file.suffix != ".safetensors" and file.name != _CONFIG:
            file.replace(folder / file.name)
    _take_files_of_base(folder, blueprint)
    edit_json(folder / _CONFIG, lambda config: _set_dtype(config, dtype))
    make_portable(folder)
    if blueprint.tokenizer.chat_template and (text := modelfile(blueprint.tokenizer)):
        (folder / MODELFILE).write_text(text, encoding="utf-8")


@torch.no_grad()
def _round_if_harmless(model: PreTrainedModel, saved: SavedModel, blueprint: Blueprint) -> torch.dtype:
    """Casts the model to its base's dtype unless that would round away what was learnt. Returns the resulting dtype."""
    dtype, choice = blueprint.config.dtype, blueprint.task.model
    if dtype not in (torch.bfloat16, torch.float16) or not (saved.has_adapters or choice.has_hub_weights):
        return torch.float32
    assert isinstance(dtype, torch.dtype)
    files = hub.weights_in(saved.folder) if saved.has_adapters else []
    files = files or hub.fetch_weights(str(choice.name), choice.revision)
    start = load_weights(files, str(choice.name), blueprint.config, dtype, may_lack=True).state_dict()
    kept = learnt = 0.0
    for name, weight in model.named_parameters():
        before = start[name].float()
        change = weight - before
        kept += float(((weight.to(start[name].dtype).float() - before) * change).sum())
        learnt += float(change.square().sum())
    if not kept >= _LEAST_KEPT * learnt or kept == float("inf"):
        name = str(dtype).removeprefix("torch.")
        logger.info("The weights are in float32, since {} would keep {:.0%} of what was learnt.", name, kept / learnt)
        return torch.float32
    for name, tensor in model.state_dict(keep_vars=True).items():
        tensor.data = tensor.data.to(start[name].dtype)  # some stay in float32
    return dtype


def _take_files_of_base(folder: Path, blueprint: Blueprint) -> None:
    choice = blueprint.task.model
    if choice.name is None:
        return
    base = hub.fetch(choice.name, choice.revision, _CONFIG, _GENERATION)
    names = []
    architectures = [hub.read_json(each / _CONFIG).get("architectures") for each in (base, folder)]
    if not choice.config and architectures[0] == architectures[1]:  # they differ if only the text model was kept
        names.append(_CONFIG)
    ends = [hub.read_json(each / _GENERATION).get("eos_token_id") for each in (base, folder)]
    if (base / _GENERATION).exists() and ends[0] == ends[1]:
        names.append(_GENERATION)
    if choice.tokenizer in (None, choice.name):
        with suppress(HubUnreachable):  # the run has already cached the files that transformers needs
            base = hub.fetch(choice.name, choice.revision, *_TOKENIZER, *_FOR_OTHER_TOOLS)
        names += [file.name for pattern in (*_TOKENIZER, *_FOR_OTHER_TOOLS) for file in base.glob(pattern)]
        if hub.read_json(base / "tokenizer_config.json").get("chat_template"):
            (folder / _TEMPLATE).unlink(missing_ok=True)
    for name in names:
        shutil.copyfile(base / name, folder / name)


def _set_dtype(config: Settings, dtype: torch.dtype) -> None:
    """Sets `dtype` or `torch_dtype`, whichever the config has, in it and in its nested configs."""
    for key, value in config.items():
        if key in ("dtype", "torch_dtype"):
            config[key] = str(dtype).removeprefix("torch.")
        elif key.endswith("_config") and isinstance(value, dict):
            _set_dtype(value, dtype)
