"""Turning a kept checkpoint into a folder that `from_pretrained` opens, and putting that where it is wanted."""

import math
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi

from swarmpulse.peers.coordinator.store.history_store import HistoryStore
from swarmpulse.peers.coordinator.store.run_store import RunStore
from swarmpulse.peers.publishing.card import model_card
from swarmpulse.peers.publishing.curves import CURVES_FILE, draw_curves
from swarmpulse.schemas.history import Point
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.schemas.stored import (
    ADAPTER_CONFIG_FILE,
    ADAPTER_FILE,
    ADAPTER_FOLDER,
    CHAIN_STATE_FILE,
    CHECKPOINT_INFO_FILE,
    RULE_STATE_FILE,
    CheckpointInfo,
)
from swarmpulse.swarm.core.history import without_undone
from swarmpulse.swarm.runtime.errors import ConfigError, SwarmpulseError, gist
from swarmpulse.swarm.runtime.files import load_stored


@contextmanager
def release(store: RunStore, link: str, scratch: Path) -> Iterator[tuple[Path, int]]:
    """A folder under `scratch`, which goes afterwards, and its step."""
    checkpoint = store.folder.path / "checkpoints" / link
    spec = store.database.spec()
    if not checkpoint.exists():
        causes = {"best": "That takes task.evaluation.", "final": "It has not ended."}
        cause = causes.get(link, "") if spec.task.is_sparse else "An all-reduce run needs --checkpoint_every."
        raise ConfigError(f"The run has no {link} checkpoint. {cause}".strip())
    try:
        with tempfile.TemporaryDirectory(prefix=".publish-", dir=scratch) as temporary:
            folder = Path(temporary, "model")  # a copy, since a live run prunes its own
            shutil.copytree(
                checkpoint.resolve(), folder, ignore=shutil.ignore_patterns(CHAIN_STATE_FILE, RULE_STATE_FILE, ".*")
            )
            step = load_stored(folder / CHECKPOINT_INFO_FILE, CheckpointInfo).step
            if (folder / ADAPTER_FILE).exists():
                folder = _merged(folder, spec)
            points = without_undone(HistoryStore(store.database).points(), store.database.rollbacks())
            then, changes = _without_later_tunings(store.database.specs(), step, points)
            (folder / CURVES_FILE).write_text(draw_curves(points))
            model_card(then, store.status(), step, points, changes).save(folder / "README.md")
            for file in folder.rglob("*.safetensors"):  # which safetensors makes private
                shutil.copymode(folder / CURVES_FILE, file)
            yield folder, step
    except OSError as error:
        raise SwarmpulseError(f"Cannot write the model under {scratch}: {gist(error)} Check the free space.") from None


def make_room(output: Path) -> Path:
    """Returns a scratch folder on the same disk."""
    try:
        output.mkdir(parents=True, exist_ok=True)
        if any(output.iterdir()):
            raise ConfigError(f"{output} is not empty. Name a new folder, or remove that one.")
    except OSError as error:
        raise ConfigError(f"Cannot make the folder {output}: {error.strerror}. Name another.") from None
    return output


def upload(folder: Path, repo: str, message: str, *, public: bool) -> str:
    """Returns its address."""
    try:
        api = HfApi()
        created = api.create_repo(repo, private=not public, exist_ok=True)
        api.upload_folder(
            repo_id=created.repo_id, folder_path=folder, commit_message=message, ignore_patterns=".publish-*"
        )
    except Exception as error:  # the hub's client raises its own errors and those of its HTTP library
        raise SwarmpulseError(
            f"Cannot upload to {repo}: {gist(error)} Check the connection, and that `hf auth login` may write there."
        ) from None
    return str(created)


def _without_later_tunings(specs: list[RunSpec], step: int, points: list[Point]) -> tuple[RunSpec, list[str]]:
    """The newest spec and the changes that led to it, less what has had no part in the weights of `step`."""
    reached_at = next((point.time for point in points if (point.step or 0) >= step), math.inf)
    earlier = [each for each in specs if (each.revised_at or 0) <= reached_at] or specs[:1]
    later = [each for each in specs[len(earlier) :] if not (each.change or "").startswith("tuned")]
    task = specs[-1].task.tuned(earlier[-1].task.tunables)
    spec = specs[-1].model_copy(update={"task": task, "left_open": earlier[-1].left_open})
    return spec, [each.change for each in earlier + later if each.change]


def _merged(checkpoint: Path, spec: RunSpec) -> Path:
    """In float32, because half precision would round much of the adapter away."""
    from safetensors import SafetensorError

    from swarmpulse.peers.training.blueprint import Blueprint  # these import PyTorch
    from swarmpulse.peers.training.saved_model import SavedModel

    folder = checkpoint.with_name("merged")
    try:
        SavedModel(checkpoint).merged(Blueprint(spec.pinned_task).config).save_pretrained(folder)
    except SafetensorError as error:
        raise OSError(error) from None
    (folder / ADAPTER_FOLDER).mkdir()
    for file in checkpoint.iterdir():
        if file.name in (ADAPTER_FILE, ADAPTER_CONFIG_FILE):
            file.rename(folder / ADAPTER_FOLDER / file.name)
        elif file.suffix != ".safetensors" and file.name != "config.json":
            file.replace(folder / file.name)
    return folder
