"""A model in the organiser's local folder. Volunteers cannot read it, so it can be `init_from` but not `model.name`."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path

from swarmpulse.schemas.stored import ADAPTER_CONFIG_FILE
from swarmpulse.schemas.task import is_hub_name
from swarmpulse.schemas.text import printable
from swarmpulse.swarm.runtime.errors import ConfigError

_ORIGINS = {ADAPTER_CONFIG_FILE: "base_model_name_or_path", "config.json": "_name_or_path"}


def model_folder(name: str, base: Path) -> Path | None:
    """The model folder that `name` refers to, relative to `base` or the working directory, if there is one."""
    folders = (each / os.path.expanduser(name) for each in (base, Path()))
    return next((each for each in folders if any(os.path.isfile(each / file) for file in _ORIGINS)), None)


def hub_origin(folder: Path) -> str | None:
    """The hub model that the folder's model was derived from, according to its config files or its model card."""
    names = []
    for file, key in _ORIGINS.items():
        with suppress(OSError, ValueError, KeyError, TypeError):
            names.append(str(json.loads((folder / file).read_bytes())[key]))
    with suppress(OSError):
        card = (folder / "README.md").read_text(errors="replace")
        names += re.findall(r"^base_model:\s*(?:- )?(\S+)$", card, re.MULTILINE)
    return next((name for name in names if "/" in name and is_hub_name(name) and not os.path.exists(name)), None)


def refuse_a_folder(name: str, base: Path) -> None:
    """Raises `ConfigError` if `name` is a local model folder, and explains how to start a run from it."""
    if (folder := model_folder(name, base)) is not None:
        origin = hub_origin(folder) or "OWNER/NAME"
        raise ConfigError(
            printable(
                f"{name} is a local folder, which volunteers cannot read. To start from its weights, name the hub "
                f'model that has its architecture and tokenizer, as model.name = "{origin}", and add init_from = '
                f'"{name}" above [task]. `swarmpulse init --model {origin} --init_from {name}` writes both.'
            )
        )
