"""A task's tokenizer, built from data files without running any code from the hub."""

from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from swarmpulse.peers.training.models import hub
from swarmpulse.schemas.task import BYTE_TOKENIZER, ModelChoice
from swarmpulse.swarm.runtime.errors import ConfigError, gist

_END_OF_TEXT = "<|endoftext|>"
_SETTINGS = ("special_tokens_map.json", "tokenizer_config.json", "chat_template.json")
_TEMPLATE = "chat_template.jinja"
_KEPT_SETTINGS = {"model_max_length": int, "padding_side": str, "clean_up_tokenization_spaces": bool}
_PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}:\n{{ message.content }}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:\n{% endif %}"
)


def load_tokenizer(choice: ModelChoice, *, for_chats: bool = False) -> PreTrainedTokenizerFast:
    """The task's tokenizer. With `for_chats`, it gets a plain chat template if it has none."""
    name = choice.tokenizer or choice.name or BYTE_TOKENIZER
    tokenizer = (
        _byte_tokenizer()
        if name == BYTE_TOKENIZER
        else _from_hub(name, choice.revision if name == choice.name else None)
    )
    return with_a_template(tokenizer) if for_chats else tokenizer


def with_a_template(tokenizer: PreTrainedTokenizerFast) -> PreTrainedTokenizerFast:
    """Gives the tokenizer a plain chat template, in place, if it has none."""
    if not tokenizer.chat_template:
        tokenizer.chat_template = "{{ bos_token }}" * bool(opening_tokens(tokenizer)) + _PLAIN_TEMPLATE
    return tokenizer


def opening_tokens(tokenizer: PreTrainedTokenizerFast) -> list[int]:
    """The BOS token's id if the tokenizer puts it before every text, or else an empty list."""
    return [each for each in tokenizer("").input_ids[:1] if each == tokenizer.bos_token_id]


def _byte_tokenizer() -> PreTrainedTokenizerFast:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=_END_OF_TEXT)


def _from_hub(name: str, revision: str | None) -> PreTrainedTokenizerFast:
    """A hub model's tokenizer. Only known settings are copied, because others can name classes and local paths."""
    folder = hub.fetch(name, revision, "tokenizer.json", _TEMPLATE, *_SETTINGS)
    try:
        backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception as error:  # tokenizers raises no narrower class
        raise ConfigError(f"The tokenizer of {name} cannot be read: {gist(error)}") from None
    backend.no_truncation()
    backend.no_padding()
    settings = {
        key: value for file in _SETTINGS for key, value in hub.read_json(folder / file).items() if value is not None
    }

    def known(*tokens: object) -> list[str]:
        texts = (each.get("content") if isinstance(each, dict) else each for each in tokens)
        return [each for each in texts if isinstance(each, str) and backend.token_to_id(each) is not None]

    special = {key: found[0] for key, value in settings.items() if key.endswith("_token") and (found := known(value))}
    special = dict(zip(["eos_token"], known(_END_OF_TEXT, "</s>", "[SEP]"), strict=False)) | special
    extras = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=_template(folder / _TEMPLATE, settings.get("chat_template")),
        extra_special_tokens=known(*extras) if isinstance(extras, list) else [],
        **special,
        **{key: settings[key] for key, kind in _KEPT_SETTINGS.items() if isinstance(settings.get(key), kind)},
    )


def _template(file: Path, listed: Any) -> str | None:
    if file.exists():
        return file.read_text(encoding="utf-8", errors="replace")
    if isinstance(listed, list):
        listed = next(
            (each.get("template") for each in listed if isinstance(each, dict) and each.get("name") == "default"), None
        )
    return listed if isinstance(listed, str) else None
