"""Turning a kept checkpoint into a folder that `from_pretrained` opens, and putting that where it is wanted."""

import math
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from loguru import logger

from swarmpulse.peers.coordinator.store.history_store import HistoryStore
from swarmpulse.peers.coordinator.store.run_store import RunStore
from swarmpulse.peers.publishing.card import model_card
from swarmpulse.peers.publishing.curves import CURVES_FILE, draw_curves
from swarmpulse.schemas.history import Point
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.schemas.stored import (
    ADAPTER_FILE,
    CHAIN_STATE_FILE,
    CHECKPOINT_INFO_FILE,
    RULE_STATE_FILE,
    WEIGHTS_FILE,
    CheckpointInfo,
)
from swarmpulse.swarm.metrics.history import without_undone
from swarmpulse.swarm.runtime.errors import ConfigError, SwarmpulseError, gist
from swarmpulse.swarm.runtime.files import load_stored


def default_checkpoint(store: RunStore) -> str:
    """The checkpoint to publish: "best" by held-out loss, or "latest" if there is none or it is the untrained model."""
    held_out = store.database.held_out()
    if held_out is None or not (store.folder.path / "checkpoints/best").exists():
        return "latest"
    if held_out.best_step == 0:
        if held_out.step:
            logger.warning(
                "No step has lowered the held-out loss, so the latest is taken. It may be worse than its base."
            )
        return "latest"
    if held_out.best_step != store.database.model_step():
        logger.info("Step {:,} has the lowest held-out loss. --checkpoint latest takes the last.", held_out.best_step)
    return "best"


@contextmanager
def release(store: RunStore, link: str, scratch: Path, *, merged: bool = True) -> Iterator[tuple[Path, int]]:
    """Yields a publishable folder, temporary and under `scratch`, and its step. `merged` merges any adapters in."""
    checkpoint = store.folder.path / "checkpoints" / link
    spec = store.database.spec()
    if not checkpoint.exists():
        causes = {"best": "That takes task.evaluation.", "final": "It has not ended."}
        cause = causes.get(link, "") if spec.task.coordinator_steps else "An all-reduce run needs --checkpoint_every."
        raise ConfigError(f"The run has no {link} checkpoint. {cause}".strip())
    try:
        with tempfile.TemporaryDirectory(prefix=".publish-", dir=scratch) as temporary:
            folder = Path(temporary, "model")  # a copy, since a live run prunes its own
            shutil.copytree(
                checkpoint.resolve(), folder, ignore=shutil.ignore_patterns(CHAIN_STATE_FILE, RULE_STATE_FILE, ".*")
            )
            step = load_stored(folder / CHECKPOINT_INFO_FILE, CheckpointInfo).step
            is_of_task = (folder / ADAPTER_FILE).exists() or (folder / "config.json").exists()
            merged = merged or (folder / WEIGHTS_FILE).exists()
            if is_of_task and merged:
                from swarmpulse.peers.publishing.model_folder import write_model  # imports PyTorch

                copy, folder = folder, folder.with_name("whole")
                write_model(copy, spec, folder)
            points = without_undone(HistoryStore(store.database).points(), store.database.rollbacks())
            then, changes = _without_later_tunings(store.database.specs(), step, points)
            (folder / CURVES_FILE).write_text(draw_curves(points))
            model_card(then, store.status(), step, points, changes, merged=merged).save(folder / "README.md")
            for file in folder.rglob("*.safetensors"):  # safetensors writes them readable by their owner only
                shutil.copymode(folder / CURVES_FILE, file)
            yield folder, step
    except OSError as error:
        raise SwarmpulseError(f"Cannot write the model under {scratch}: {gist(error)} Check the free space.") from None


def make_output_folder(output: Path) -> Path:
    """Creates the output folder, which must be empty, and returns it for use as scratch space on the same disk."""
    try:
        output.mkdir(parents=True, exist_ok=True)
        if any(output.iterdir()):
            raise ConfigError(f"{output} is not empty. Name a new folder, or remove that one.")
    except OSError as error:
        raise ConfigError(f"Cannot make the folder {output}: {error.strerror}. Name another.") from None
    return output


def _without_later_tunings(specs: list[RunSpec], step: int, points: list[Point]) -> tuple[RunSpec, list[str]]:
    """The newest spec and the list of changes to it, leaving out tunings made after the run reached `step`."""
    reached_at = next((point.time for point in points if (point.step or 0) >= step), math.inf)
    earlier = [each for each in specs if (each.revised_at or 0) <= reached_at] or specs[:1]
    later = [each for each in specs[len(earlier) :] if not (each.change or "").startswith("tuned")]
    task = specs[-1].task.tuned(earlier[-1].task.tunables)
    spec = specs[-1].model_copy(update={"task": task, "left_open": earlier[-1].left_open})
    return spec, [each.change for each in earlier + later if each.change]
