"""Files from the Hugging Face hub. A name in a run spec never reaches a loader, which could take it as a path."""

import json
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars

from swarmpulse.swarm.errors import ConfigError, gist


def fetch(name: str, revision: str | None, wanted: str, *also: str) -> Path:
    """A folder that holds `wanted`, and those of `also` that exist."""
    folder = _download(name, revision, [wanted, *also], quiet=True)
    if not (folder / wanted).is_file():
        raise ConfigError(f"{name} on the hub has no {wanted}. The organiser must choose one that does.")
    return folder


def fetch_weights(name: str, revision: str | None) -> list[Path]:
    folder = _download(name, revision, ["model.safetensors", "model-*.safetensors"])
    files = sorted(folder.glob("model.safetensors")) or sorted(folder.glob("model-*.safetensors"))
    if not files:
        raise ConfigError(
            f"{name} has no safetensors weights, and a pickle could run code on this machine. "
            "The organiser must choose another model, or set pretrained = false."
        )
    return files


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError:
        content = None
    if not isinstance(content, dict):
        raise ConfigError(f"{path} does not hold a JSON object. The organiser must choose another model.")
    return content


def _download(name: str, revision: str | None, patterns: list[str], *, quiet: bool = False) -> Path:
    try:
        with disable_progress_bars() if quiet else nullcontext():
            return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except Exception as error:  # the hub's client raises its own errors and those of its HTTP library
        raise ConfigError(
            f"Cannot fetch {name} from the Hugging Face hub: {gist(error)} "
            "Check the name and the connection; a gated model needs `hf auth login`."
        ) from None
