"""Making a folder that transformers 5 has written mean the same to transformers 4, llama.cpp and Ollama."""

import copy
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING

from swarmpulse.peers.training.models.hub import read_json

Settings = dict[str, Any]

_NAMING_CODE = ("auto_map", "custom_pipelines", "transformers_weights", "attn_implementation", "_attn_implementation")
_NOT_SCALING = ("rope_theta", "partial_rotary_factor")


def make_portable(folder: Path) -> None:
    """Rewrites a model folder's configs in place. A file that needs no change is left untouched."""
    template = folder / "chat_template.jinja"
    edit_json(folder / "config.json", _for_models)
    edit_json(folder / "tokenizer_config.json", _for_tokenizers)
    if template.exists():  # Ollama looks for it only in tokenizer_config.json
        text = template.read_text(encoding="utf-8", errors="replace")
        edit_json(folder / "tokenizer_config.json", lambda settings: settings.update(chat_template=text))


def edit_json(path: Path, edit: Callable[[Settings], None]) -> None:
    if path.exists():
        old = read_json(path)
        edit(new := copy.deepcopy(old))
        if new != old:
            path.write_text(json.dumps(new, indent=2) + "\n")


def _for_models(config: Settings) -> None:
    """Adds the keys that transformers 4 reads. It ignores `rope_parameters` and renamed keys, and uses defaults."""
    for key in _NAMING_CODE:
        config.pop(key, None)
    for key, part in config.items():
        if key.endswith("_config") and isinstance(part, dict):
            _for_models(part)
    if not (rope := config.get("rope_parameters")):
        return
    if config.get("model_type") in CONFIG_MAPPING:
        aliases = CONFIG_MAPPING[config["model_type"]].attribute_map
        config |= {old: config[new] for old, new in aliases.items() if new in config and old not in config}
    if local := rope.get("sliding_attention"):
        config.setdefault("rope_local_base_freq", local.get("rope_theta"))
    rope = rope.get("full_attention") or rope
    old = {key: rope[key] for key in _NOT_SCALING if key in rope}
    if config.get("model_type") == "gpt_neox":
        old |= {"rotary_emb_base": rope.get("rope_theta"), "rotary_pct": rope.get("partial_rotary_factor", 1.0)}
    if rope.get("rope_type", "default") != "default":
        old["rope_scaling"] = {key: value for key, value in rope.items() if key not in _NOT_SCALING}
    config |= old | config


def _for_tokenizers(settings: Settings) -> None:
    settings.pop("auto_map", None)
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        # Version 4 adds token_type_ids, which GPT-2 takes for more tokens and other models refuse.
        settings.setdefault("model_input_names", ["input_ids", "attention_mask"])
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
