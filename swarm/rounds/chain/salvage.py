"""Recovery from damage to a chain's files: the run goes on from the furthest step that can still be rebuilt."""

import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from loguru import logger

from swarmpulse.schemas.chain import ModelInfo, Snapshot
from swarmpulse.schemas.stored import CHAIN_STATE_FILE, ChainState
from swarmpulse.swarm.protocol.blobs import BlobStore
from swarmpulse.swarm.protocol.identity import Identity
from swarmpulse.swarm.rounds.chain.catch_up import Link, read_link
from swarmpulse.swarm.rounds.chain.chain import Chain
from swarmpulse.swarm.rounds.chain.files import (
    DAMAGED_FOLDER,
    HEAD_FILE,
    StepsDamaged,
    blobs_in,
    blobs_of_snapshot,
    blobs_of_step,
    stored_head,
    write_head,
)
from swarmpulse.swarm.rounds.chain.rollback import weights_in
from swarmpulse.swarm.runtime.errors import ConfigError, SwarmpulseError
from swarmpulse.swarm.runtime.files import NewerFormat, load_stored, set_aside
from swarmpulse.swarm.sync.kept_models import CHAIN_FOLDER, KeptModels

_NOTES_FILE = "notes.txt"
_FIRST_BYTES = 128  # enough of a blob to tell whether it is a step or a snapshot


def note_damage(state_dir: Path, text: str) -> None:
    """Log and record damage. The status shows the last note until the folder of damaged files is deleted."""
    aside = state_dir / CHAIN_FOLDER / DAMAGED_FOLDER
    logger.warning("{} What was damaged is in {}. Check the disk, and then delete that folder.", text, aside)
    with suppress(OSError):
        aside.mkdir(parents=True, exist_ok=True)
        with (aside / _NOTES_FILE).open("a") as file:
            file.write(f"{text}\n")


def last_damage(state_dir: Path) -> list[str]:
    with suppress(OSError, ValueError):
        return (state_dir / CHAIN_FOLDER / DAMAGED_FOLDER / _NOTES_FILE).read_text().splitlines()[-1:]
    return []


def mend_head(state_dir: Path, signer: Identity, steps_taken: int, *, has_standbys: bool) -> None:
    """Salvage the chain if its head is lost, before the owner reads it. `steps_taken` comes from the run's database."""
    folder = state_dir / CHAIN_FOLDER
    with suppress(StepsDamaged):
        if stored_head(folder) is not None or not (steps_taken and blobs_in(folder).names()):
            return
    salvage(state_dir, signer, steps_taken, has_standbys=has_standbys)


def salvage(state_dir: Path, signer: Identity, steps_taken: int, *, has_standbys: bool) -> Chain | None:
    """Rebuild the chain from intact files. Failing that, return None if there are standbys, or raise `ConfigError`."""
    folder = state_dir / CHAIN_FOLDER
    store = blobs_in(folder)
    links, snapshots = _survey(store)
    _restore_description(state_dir, store, links.values())
    whole = next(_whole_steps(store, links, snapshots), None)
    if (folder / HEAD_FILE).exists():
        set_aside(folder / HEAD_FILE, folder / DAMAGED_FOLDER)
    chain = _from_checkpoint(state_dir, signer, links.values(), beyond=whole and whole[0])
    if chain is None and whole is not None:
        write_head(folder, whole[0].digest, [whole[1]])
        chain = Chain.load(folder)
    if chain is None and has_standbys:
        note_damage(state_dir, "No step could be read, so they are fetched from another coordinator.")
        return None
    if chain is None:
        raise ConfigError(
            f"The run's steps are damaged, and no snapshot or checkpoint is intact. Restore {folder} from a copy, or "
            "start a new run with --init_from a peer's checkpoint."
        )
    step = chain.link.step
    last = max([steps_taken, *(each.step.step for each in links.values() if each.step.rollback == step.rollback)])
    lost = f"Step {last:,} was" if last == step.step + 1 else f"Steps {step.step + 1:,} to {last:,} were"
    outcome = "No step was lost" if last <= step.step else f"{lost} lost" + ", unless a standby has more" * has_standbys
    note_damage(state_dir, f"A file of the run's steps was damaged. {outcome}, and it goes on from step {step.step:,}.")
    return chain


def _survey(store: BlobStore) -> tuple[dict[str, Link], dict[str, str]]:
    """Scan the store for readable steps and for snapshots' digests. Both are keyed by the step's digest."""
    links = {}
    snapshots = {}
    for digest in store.names():
        with suppress(SwarmpulseError, OSError):
            with (store.folder / digest).open("rb") as file:
                start = file.read(_FIRST_BYTES)
            if b"step/2/" in start:
                links[digest] = read_link(store, digest)
            elif start.startswith(b'{"step":'):
                snapshots[store.get_message(digest, Snapshot).head] = digest
    return links, snapshots


def _restore_description(state_dir: Path, store: BlobStore, links: Iterable[Link]) -> None:
    models = {each.step.model for each in links}
    if not (models and _are_intact(store, models)):
        for state in _checkpoint_states(state_dir):
            if state.description:
                store.put(state.description)


def _checkpoint_states(state_dir: Path) -> Iterator[ChainState]:
    for checkpoint in KeptModels(state_dir).resumable().values():
        with suppress(ConfigError):
            yield load_stored(checkpoint / CHAIN_STATE_FILE, ChainState)


def _whole_steps(
    store: BlobStore, links: Mapping[str, Link], snapshots: Mapping[str, str]
) -> Iterator[tuple[Link, str]]:
    """The steps that intact files can rebuild, the furthest first, each with the digest of its snapshot."""
    intact = {digest for digest, link in links.items() if _are_intact(store, [link.step.model, *blobs_of_step(link)])}
    for last in sorted((links[each] for each in intact), key=_rank, reverse=True):
        digest: str | None = last.digest
        while digest is not None and digest in intact:
            if digest in snapshots and _is_whole_snapshot(store, snapshots[digest]):
                yield last, snapshots[digest]
                break
            digest = links[digest].step.parent


def _from_checkpoint(state_dir: Path, signer: Identity, links: Iterable[Link], beyond: Link | None) -> Chain | None:
    """A chain from the newest checkpoint past `beyond`. A damaged one is set aside, or it would stay `latest`."""
    folder = state_dir / CHAIN_FOLDER
    newest = max(links, key=_rank, default=None)
    like = newest.step if newest else next((each.step for each in _checkpoint_states(state_dir) if each.step), None)
    if like is None or not _are_intact(blobs_in(folder), [like.model]):
        return None
    info = blobs_in(folder).get_message(like.model, ModelInfo)
    for step, checkpoint in sorted(KeptModels(state_dir).resumable().items(), reverse=True):
        if beyond is not None and step <= beyond.step.step:
            break
        try:
            weights = weights_in(checkpoint, info)
        except NewerFormat:
            raise
        except ConfigError:
            set_aside(checkpoint, folder / DAMAGED_FOLDER)
            continue
        rollback = load_stored(checkpoint / CHAIN_STATE_FILE, ChainState).rollback
        if beyond is not None and rollback < beyond.step.rollback:  # its step has been undone
            continue
        changes = {"step": step, "closed_at": time.time(), "rollback": rollback}
        return Chain.rooted(folder, signer, like.model_copy(update=changes), weights)
    return None


def _rank(link: Link) -> tuple[int, int, float]:
    return link.step.rollback, link.step.step, link.step.closed_at


def _is_whole_snapshot(store: BlobStore, digest: str) -> bool:
    return _are_intact(store, blobs_of_snapshot(digest, store.get_message(digest, Snapshot)))


def _are_intact(store: BlobStore, digests: Iterable[str]) -> bool:
    with suppress(SwarmpulseError):
        for digest in digests:
            store.get(digest)
        return True
    return False
