"""Files from the Hugging Face hub. A name in a run spec never reaches a loader, which could take it as a path."""

import glob
import json
import sys
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils.tqdm import disable_progress_bars

from swarmpulse.swarm.runtime.errors import ConfigError, HubUnreachable, gist
from swarmpulse.swarm.runtime.progress_bar import library_bar
from swarmpulse.swarm.runtime.proxies import proxy_hint

WEIGHTS_INDEX = "model.safetensors.index.json"


def fetch(name: str, revision: str | None, wanted: str, *also: str) -> Path:
    """Downloads `wanted`, and those of `also` that exist. Returns their folder, which is named after the commit."""
    folder = _download(name, revision, [wanted, *also], quiet=True)
    if not (folder / wanted).is_file():
        raise ConfigError(f"{name} on the hub has no {wanted}. The organiser must choose one that does.")
    return folder


def fetch_weights(name: str, revision: str | None) -> list[Path]:
    folder = _download(name, revision, [WEIGHTS_INDEX, "config.json"], quiet=True)
    shards = list(map(glob.escape, _shard_names(folder))) or ["model-*.safetensors"]
    folder = _download(name, revision, ["model.safetensors", *shards], quiet=not sys.stderr.isatty())
    if not (files := weights_in(folder)):
        raise ConfigError(
            f"{name} has no safetensors weights, and a pickle could run code on this machine. "
            "The organiser must choose another model, or set pretrained = false."
        )
    return files


def weights_in(folder: Path) -> list[Path]:
    shards = [folder / name for name in _shard_names(folder)] or sorted(folder.glob("model-*.safetensors"))
    return list(folder.glob("model.safetensors")) or shards


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError:
        content = None
    if not isinstance(content, dict):
        raise ConfigError(f"{path} does not hold a JSON object. The organiser must choose another model.")
    return content


def _shard_names(folder: Path) -> list[str]:
    """The weight files that the folder's index lists. It is untrusted, so only safetensors within the folder count."""
    listed = read_json(folder / WEIGHTS_INDEX).get("weight_map")
    names = set(map(str, listed.values())) if isinstance(listed, dict) else set()
    return sorted(
        name for name in names if name.endswith(".safetensors") and not {"", ".."}.intersection(name.split("/"))
    )


def _download(name: str, revision: str | None, patterns: list[str], *, quiet: bool) -> Path:
    """Downloads the matching files, with the cache as a fallback, which the hub's client omits when a proxy fails."""
    try:
        with disable_progress_bars() if quiet else nullcontext():
            bar: Any = None if quiet else library_bar(f"Downloading {name}")
            return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, tqdm_class=bar))
    except Exception as error:  # the hub's client raises its own errors and those of its HTTP library
        refusal = next((each for each in (error, error.__cause__) if isinstance(each, HfHubHTTPError)), None)
        is_verdict = isinstance(error, HFValidationError) or (
            refusal and refusal.response.status_code in (401, 403, 404)
        )
        with suppress(OSError, ValueError):
            if not is_verdict:
                return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, local_files_only=True))
        raise (ConfigError if is_verdict else HubUnreachable)(
            f"Cannot fetch {name} from the Hugging Face hub: {gist(refusal or error)} "
            f"Check the name and the connection; a gated model needs `hf auth login`.{proxy_hint()}"
        ) from None
